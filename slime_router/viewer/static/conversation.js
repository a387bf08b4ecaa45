// A turn as messages, and what happened at a fork.

import { count, counted, h } from "./dom.js";

// Characters that stay at each end of a folded text. Instructions are alike in every rollout, so they keep fewer.
const EDGE = 500;
export const SHORT_EDGE = 150;
const LONGEST_WORD = 40;

// The middle of a long text is folded away.
export function folded(text, className, edge = EDGE) {
  if (text.length < 3 * edge) return h("div", { className }, text);
  const nextSpace = (at) => at + Math.max(text.slice(at, at + LONGEST_WORD).search(/\s/), 0);
  const [start, end] = [nextSpace(edge), nextSpace(text.length - edge)];
  const [head, middle, tail] = [text.slice(0, start), text.slice(start, end), text.slice(end)];
  const details = h("details", {}, h("summary", {}, `${count(middle.length)} more characters`));
  details.addEventListener("toggle", () => details.append(middle), { once: true });
  return h("div", { className }, head, details, tail);
}

export const message = ({ role, text, reasoning, calls }, isSampled = false) =>
  h(
    "div",
    { className: `message ${role}${isSampled ? " own" : ""}` },
    h("h4", {}, role),
    reasoning && h("div", { className: "reasoning" }, h("h4", {}, "reasoning"), folded(reasoning, "prose")),
    text && folded(text, "prose", role === "system" ? SHORT_EDGE : EDGE),
    calls.map(([name, given]) => h("div", { className: "call" }, h("h4", {}, "calls ", h("code", {}, name)), folded(given, "text"))),
  );

function change({ kind, role, recorded, sent }) {
  const side = (runs, tag) => h("div", { className: "text" }, runs.map(([text, differs]) => (differs ? h(tag, {}, text) : text)));
  return [h("h4", { className: "change" }, `${kind[0].toUpperCase()}${kind.slice(1)}: ${role ? `a message of the ${role}` : "text"}`), side(recorded, "del"), side(sent, "ins")];
}

export const fork = ({ by, changes, more }, before) =>
  h(
    "div",
    { className: "parting" },
    h("p", { className: "fork" }, `This prompt does not go on from turn ${before}. `, changes.length ? `These are the differences in their ${by}.` : "Their texts are equal, but their tokens are not."),
    changes.length > 0 && [h("h4", {}, `Turn ${before} and its reply`), h("h4", {}, "This prompt")],
    changes.map(change),
    more > 0 && h("p", { className: "dim" }, `${counted(more, "more difference")} are not shown.`),
  );
