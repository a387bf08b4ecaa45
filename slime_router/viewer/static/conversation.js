// A turn as messages, and what happened at a fork.

import { count, counted, h } from "./dom.js";

// Characters that stay at each end of a folded text. Instructions are alike in every rollout, so they keep fewer.
const EDGE = 500;
export const SHORT_EDGE = 150;
const LONGEST_WORD = 40;

export const FORKS = {
  trimmed: "Cut off: the client dropped the end of a reply",
  edited: "Edited: the client changed a reply",
  reply_dropped: "Dropped: the prompt goes on without the reply",
  retokenized: "Retokenized: the worker's media processor split a reply differently",
  reasoning_dropped: "Reasoning dropped: the template or the agent left it out",
  history_rewritten: "Rewritten: the template shows earlier messages differently now",
  message_changed: "Message changed: the agent sent back something that was not sampled",
  turns_dropped: "Turns dropped: the agent kept the latest turns and left out earlier ones",
  history_replaced: "History replaced: the prompt leaves out the earlier turns, as after a summary",
  context_changed: "Context changed: every reply is still there, but an earlier message or result is not",
};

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

export const message = ({ role, text, reasoning, calls, rewritten }, isSampled = false) =>
  h(
    "div",
    { className: `message ${role}${isSampled ? " own" : ""}` },
    h("h4", {}, role, rewritten && ", as the model read it"),
    reasoning && h("div", { className: "reasoning" }, h("h4", {}, "reasoning"), folded(reasoning, "prose")),
    text && folded(text, "prose", role === "system" ? SHORT_EDGE : EDGE),
    calls.map((call) => h("div", { className: "call" }, h("h4", {}, "calls ", h("code", {}, call.name)), folded(call.text, "text"))),
  );

export function fork({ cause, position, lost_replies: lost, before, recorded, sent }, leftTurn) {
  const side = (title, runs, tag) =>
    h("div", {}, h("h4", {}, title), h("div", { className: "text" }, h("span", { className: "dim" }, before), runs.map(([text, differs]) => (differs ? h(tag, {}, text) : text))));
  return h(
    "div",
    { className: "parting" },
    h("p", { className: "fork" }, `${FORKS[cause] ?? cause}, at token ${count(position)} of turn ${leftTurn}'s history.`, lost > 0 && ` It lacks ${counted(lost, "earlier turn")}.`),
    side("What was recorded", recorded, "del"),
    side("What the next prompt had", sent, "ins"),
  );
}
