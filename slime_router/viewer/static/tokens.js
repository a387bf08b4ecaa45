// A turn's sampled tokens. Only those near the screen are drawn, so that a rollout of any length opens at once.

import { h } from "./dom.js";

const CHUNK_TOKENS = 300;
const STATES = { t: "trained", e: "elsewhere", m: "masked", d: "dropped" };
export const LOGPROB_STEPS = [-0.1, -0.5, -1.5, -3];
// Of the teacher's logprob less the student's.
export const GAP_STEPS = [-0.25, -1, -2, -4];
export const VERSION_COLOURS = 6;

// Where each chunk ends: at a line break if there is one soon, so that no line is cut.
function ends(pieces) {
  const found = [];
  for (let end = 0; end < pieces.length; found.push(end)) {
    const least = Math.min(end + CHUNK_TOKENS, pieces.length);
    const breakAt = pieces.slice(least - 1, least + CHUNK_TOKENS).findIndex((piece) => piece.endsWith("\n"));
    end = least + Math.max(breakAt, 0);
  }
  return found;
}

export const versionAt = (turn, index) => turn.spans.find(([, end]) => index < end)?.[0];

function token(turn, index, versions) {
  const [piece, logprob, state] = [turn.pieces[index], turn.logprobs[index], STATES[turn.states[index]]];
  const classes = [state, `v${versions.indexOf(versionAt(turn, index)) % VERSION_COLOURS}`];
  if (logprob !== null) classes.push(`p${LOGPROB_STEPS.filter((step) => logprob < step).length}`);
  const gap = logprob === null ? NaN : turn.teacher[index] - logprob;
  if (!Number.isNaN(gap)) classes.push(gap > -GAP_STEPS[0] ? "likes" : `g${GAP_STEPS.filter((step) => gap < step).length}`);
  if (/^[\p{Cf}\p{M}\0-\x08\x0b-\x1f\x7f]*$/u.test(piece)) classes.push("widthless");
  const parts = piece.split(/(\n)/).map((part) => (part === "\n" ? h("i", { className: "newline" }, part) : part));
  const element = h("span", { className: classes.join(" ") }, parts);
  element.dataset.logprob = logprob === null ? "?" : logprob.toFixed(2);
  if (state !== "dropped") element.dataset.position = turn.start + index;
  if (piece.includes("\n")) element.classList.add("breaks");
  return element;
}

export class TokenDrawer {
  #draws = new Map();
  #chunks = [];
  #observer = new IntersectionObserver((seen) => seen.forEach((one) => one.isIntersecting && this.#draw(one.target)), { rootMargin: "600px" });

  constructor(versions, signal) {
    this.versions = versions;
    signal.addEventListener("abort", () => this.#observer.disconnect());
  }

  chunks(turn) {
    return ends(turn.pieces).map((end, place, all) => {
      const start = all[place - 1] ?? 0;
      const element = h("div", { className: "sampled" }, turn.pieces.slice(start, end).join(""));
      const indexes = () => Array.from({ length: end - start }, (_, index) => start + index);
      this.#draws.set(element, () => element.replaceChildren(...indexes().map((index) => token(turn, index, this.versions))));
      this.#chunks.push([turn.start + start, Math.min(turn.start + end, turn.end), element]);
      this.#observer.observe(element);
      return element;
    });
  }

  // The element of the token at a position of the row, if it is a sampled one.
  at(position) {
    const [, , element] = this.#chunks.find(([start, end]) => start <= position && position < end) ?? [];
    if (element) this.#draw(element);
    return element?.querySelector(`[data-position="${position}"]`);
  }

  // The first token that is on the screen below `top`, if any is.
  firstBelow(top) {
    const isBelow = (element) => element.getBoundingClientRect().bottom > top;
    const [, , element] = this.#chunks.find(([start, end, chunk]) => start < end && isBelow(chunk)) ?? [];
    if (element) this.#draw(element);
    return [...(element?.querySelectorAll("[data-position]") ?? [])].find(isBelow);
  }

  #draw(element) {
    this.#draws.get(element)?.();
    this.#draws.delete(element);
    this.#observer.unobserve(element);
  }
}
