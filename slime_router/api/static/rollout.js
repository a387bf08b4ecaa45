// One rollout: the tree of its turns, and the tokens of the path to the chosen one.
import { badge, count, h, load } from "./dom.js";

const FORKS = {
  trimmed: "the client cut off the end of the reply",
  edited: "the client changed the reply",
  retokenized: "the worker tokenized the prompt differently",
  reasoning_dropped: "earlier reasoning was dropped",
  history_rewritten: "the template rewrote earlier messages",
  message_changed: "an earlier message came back changed",
};
const MODES = ["mask", "logprob", "version"];
// A span for each of 100,000 tokens would take seconds, so a block stays plain text until it scrolls into view.
const BLOCK_TOKENS = 400;
const SHOWN_CONTEXT = 2000;
const VERSION_COLOURS = 6;
const LOGPROB_STEPS = [-0.1, -0.5, -1.5, -3];

function link(turns) {
  const byId = new Map(turns.map((turn) => [turn.id, Object.assign(turn, { children: [] })]));
  const top = { children: [] };
  for (const turn of turns) {
    turn.above = byId.get(turn.parent);
    turn.number = (turn.above?.number ?? 0) + 1;
    (turn.above ?? top).children.push(turn);
  }
  return top.children;
}

function whyForked(turn, siblings) {
  if (!turn.fork) return siblings.length > 1 && siblings[0] !== turn ? "another reply from the same point" : "";
  const where = turn.above ? `after ${turn.kept} of ${turn.above.ids.length} tokens` : "from the start";
  return `forks ${where}: ${FORKS[turn.fork] ?? turn.fork}`;
}

function tree(roots, choose) {
  const list = h("ol", { className: "tree" });
  const pending = roots.map((turn) => [turn, 0, roots]).reverse();
  while (pending.length) {
    const [turn, depth, siblings] = pending.pop();
    turn.why = whyForked(turn, siblings);
    turn.button = h(
      "button",
      { onclick: () => choose(turn) },
      `Turn ${turn.number} `,
      h("span", { className: "dim" }, `${count(turn.ids.length)} tokens `),
      turn.status && badge(turn.status),
      turn.reward !== null && badge(`reward ${turn.reward}`, "reward"),
      turn.why && h("small", { className: "fork" }, turn.why),
    );
    const item = list.appendChild(h("li", { className: depth ? "branch" : "" }, turn.button));
    item.style.marginLeft = `${Math.min(depth, 8) * 14}px`;
    const forks = turn.children.length > 1 || Boolean(turn.status);
    for (const child of turn.children.toReversed()) pending.push([child, depth + forks, turn.children]);
  }
  return list;
}

function context(text) {
  const block = h("div", { className: "context" }, text);
  if (text.length > SHOWN_CONTEXT) {
    const label = `show ${count(text.length - SHOWN_CONTEXT)} more characters`;
    const more = h("button", { onclick: () => block.replaceChildren(text) }, label);
    block.replaceChildren(text.slice(0, SHOWN_CONTEXT / 2), more, text.slice(-SHOWN_CONTEXT / 2));
  }
  return block;
}

function token(turn, index, kept, versions) {
  const [logprob, version] = [turn.logprobs[index], turn.spans.find(([, end]) => index < end)[0]];
  const colours = `v${versions.indexOf(version) % VERSION_COLOURS} p${LOGPROB_STEPS.filter((step) => logprob < step).length}`;
  const className = index >= kept ? "dropped" : logprob === null ? "masked" : `trained ${colours}`;
  const title = `position ${turn.start + index}, id ${turn.ids[index]}, logprob ${logprob ?? "unknown"}, version ${version}`;
  return h("span", { className, title }, turn.pieces[index]);
}

function sampled(turn, kept, versions, watcher) {
  const blocks = [];
  for (let start = 0, end = 0; start < turn.ids.length; start = end) {
    // A block ends a line, so it ends at a line break if one is near.
    const limit = Math.min(start + 3 * BLOCK_TOKENS, turn.ids.length);
    end = Math.min(start + BLOCK_TOKENS, limit);
    while (end < limit && !turn.pieces[end - 1].endsWith("\n")) end++;
    const [first, pieces] = [start, turn.pieces.slice(start, end)];
    const block = h("div", { className: "sampled" }, pieces.join(""));
    block.colour = () => block.replaceChildren(...pieces.map((_, at) => token(turn, first + at, kept, versions)));
    watcher.observe(block);
    blocks.push(block);
  }
  return blocks;
}

function legend(mode, versions) {
  const key = (className, text) => h("span", { className }, text);
  const keys = {
    mask: [key("trained", "mask 1")],
    logprob: ["0", ...LOGPROB_STEPS].map((step, index) => key(`trained p${index}`, `below ${step}`)),
    version: versions.map((version, index) => key(`trained v${index % VERSION_COLOURS}`, version)).slice(-12),
  };
  return [...keys[mode], key("context", "context"), key("masked", "sampled, mask 0"), key("dropped", "not taken up")];
}

export async function showRollout(main, signal, id) {
  const { session, turns } = await load(`rollouts/${id}`, signal);
  const versions = [...new Set(turns.flatMap((turn) => turn.spans.map(([version]) => version)))];
  const [path, keys] = [h("div"), h("p", { className: "legend" })];
  const watcher = new IntersectionObserver(
    (entries) => {
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        watcher.unobserve(target);
        target.colour();
      }
    },
    { rootMargin: "600px" },
  );
  signal.addEventListener("abort", () => watcher.disconnect());

  function choose(last) {
    watcher.disconnect();
    for (const turn of turns) turn.button.className = "";
    const sections = [];
    for (let turn = last, kept = last.ids.length; turn; kept = turn.kept, turn = turn.above) {
      turn.button.className = "chosen";
      const facts = `Turn ${turn.number} · tokens ${turn.start} to ${turn.start + kept} · ${turn.finish_reason}`;
      const heading = h("h3", { title: JSON.stringify(turn.sampling_params) }, facts, h("span", { className: "fork" }, turn.why));
      sections.push(h("section", {}, heading, context(turn.context), sampled(turn, kept, versions, watcher)));
    }
    path.replaceChildren(...sections.reverse());
  }

  const view = h("article");
  function colourBy(mode) {
    view.className = `by-${mode}`;
    keys.replaceChildren(...legend(mode, versions));
  }
  const modes = MODES.map((mode, index) =>
    h("label", {}, h("input", { type: "radio", name: "mode", checked: !index, onchange: () => colourBy(mode) }), mode),
  );
  view.append(h("div", { className: "tools" }, h("div", {}, "Colour by", modes), keys), path);
  const side = h("aside", {}, h("h2", {}, session || `Rollout ${id}`), tree(link(turns), choose));
  main.append(h("div", { className: "rollout" }, side, view));
  colourBy(MODES[0]);
  choose(turns.at(-1));
}
