// Finding a text within a branch.

import { h } from "./dom.js";

const MOST_HITS = 1000;

// Each hit has its `turn`, and either its `start` and `end` in that turn's context, or the `position` of its first sampled token.
export function hitsOf(turns, text) {
  if (!text) return [];
  const pattern = new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  const texts = turns.map((turn) => turn.context + turn.pieces.slice(0, turn.end - turn.start).join(""));
  const hits = [];
  let [place, turnStart] = [0, 0];
  for (const { index } of texts.join("").matchAll(pattern)) {
    while (index >= turnStart + texts[place].length) turnStart += texts[place++].length;
    const [turn, start] = [turns[place], index - turnStart];
    let passed = turn.context.length;
    if (start < passed) hits.push({ turn, start, end: start + text.length });
    else hits.push({ turn, position: turn.start + turn.pieces.findIndex((piece) => (passed += piece.length) > start) });
    if (hits.length === MOST_HITS) break;
  }
  return hits;
}

// A turn's whole context, with one hit marked.
export const markedContext = ({ turn: { context }, start, end }) =>
  h("div", { className: "text context" }, context.slice(0, start), h("mark", {}, context.slice(start, end)), context.slice(end));
