import { FORKS, SHORT_EDGE, folded, fork, message } from "./conversation.js";
import { load } from "./data.js";
import { address, badge, clipped, count, counted, date, figure, h, link } from "./dom.js";
import { LOGPROB_STEPS, TokenDrawer, VERSION_COLOURS, versionAt } from "./tokens.js";

const COLOURINGS = ["mask", "logprob", "version"];
const MOST_INDENT = 6;
const NOT_EXPORTED = {
  trimmed: "a later prompt cut off the end of its last reply",
  abandoned: "its request was sent again, or its session began again",
  aborted: "its last reply was aborted",
  failed: "its episode failed",
  evaluation: "it has train: false",
};

// Turns in the order of their tree, each with how many forks lie above it.
function ordered(outline) {
  const children = Map.groupBy(outline, (turn) => turn.parent);
  const found = [];
  const waiting = (children.get(null) ?? []).map((turn) => [turn, 0]).reverse();
  while (waiting.length) {
    const [turn, depth] = waiting.pop();
    found.push([turn, depth]);
    const next = children.get(turn.id) ?? [];
    waiting.push(...next.map((child) => [child, depth + (next.length > 1 || turn.status !== null)]).reverse());
  }
  return found;
}

function outlineItem(turn, depth, number, isShown) {
  const item = h(
    "a",
    { className: isShown ? "shown" : "" },
    h("strong", {}, `Turn ${number}`),
    h("small", {}, ` ${counted(turn.sampled, "token")}`, turn.agent && `, ${turn.agent}`),
    turn.fork && h("span", { className: "fork" }, FORKS[turn.fork]?.split(":")[0] ?? turn.fork),
    h(
      "span",
      { className: "badges" },
      turn.status && badge(turn.status, turn.not_exported ? "held" : turn.status),
      turn.not_exported && badge("not exported", "held"),
      turn.reward !== null && badge(`reward ${figure(turn.reward)}`, "reward"),
      Object.entries(turn.parts ?? {}).map(([name, value]) => badge(`${name} ${figure(value)}`, "reward")),
      turn.flags.filter((flag) => flag !== "forked").map((flag) => badge(flag, "flag")),
    ),
  );
  item.style.marginLeft = `${10 * Math.min(depth, MOST_INDENT)}px`;
  return item;
}

function legend(colour, branch, versions) {
  const key = (className, text) => h("span", { className }, text);
  if (colour === "version") return versions.map((version, place) => key(`v${place % VERSION_COLOURS}`, version));
  if (colour === "logprob") return [key("p0", `${LOGPROB_STEPS[0]} or more`), LOGPROB_STEPS.map((step, place) => key(`p${place + 1}`, `below ${step}`))];
  return [
    key("trained", branch.not_exported ? "trains only if asked for" : "trains"),
    key("elsewhere", "trains in another branch"),
    key("masked", "masked"),
    key("dropped", "not in this branch"),
    key("context", "context"),
  ];
}

function section(turn, number, drawer) {
  const facts = [date(turn.time), turn.finish_reason, turn.model, turn.agent, turn.worker].filter(Boolean).join(" · ");
  return h(
    "section",
    { id: `turn-${turn.id}` },
    h("h3", {}, clipped(h("strong", {}, `Turn ${number}`), " ", turn.flags.map((flag) => badge(flag, "flag")), facts)),
    turn.fork && fork(turn.fork),
    h("div", { className: "conversation" }, turn.messages.map((one) => message(one)), message(turn.reply, true)),
    h("div", { className: "tokens" }, folded(turn.context, "text context", SHORT_EDGE), drawer.chunks(turn)),
  );
}

export async function showRollout(page) {
  const { main, signal, id } = page;
  let parameters = page.parameters;
  const data = await load(`rollouts/${id}`, { branch: parameters.branch ?? "" }, signal);
  const { branch } = data;
  const title = h(
    "div",
    { className: "title" },
    h("h2", {}, clipped(data.session || `Rollout ${data.id}`)),
    ![null, "rewarded"].includes(data.outcome) && badge(data.outcome, "held"),
    data.group_id !== null && clipped(link("group", { name: data.group_id }, `Group ${data.group_id}`)),
    data.metadata !== "null" && clipped(h("code", {}, data.metadata)),
  );
  if (!branch) return main.append(title, h("p", {}, data.failed ? "This episode failed before its first turn." : "It has no turn yet."));

  const numbers = new Map(data.outline.map((turn, place) => [turn.id, place + 1]));
  const onPath = new Set(branch.turns.map((turn) => turn.id));
  const versions = [...new Set(branch.turns.flatMap((turn) => turn.spans.map(([version]) => version)))];
  const drawer = new TokenDrawer(versions, signal);
  const turnAt = (position) => branch.turns.find((turn) => position < turn.end);
  const to = (changes) => address(`rollouts/${id}`, { ...parameters, branch: branch.leaf, ...changes });

  const items = ordered(data.outline).map(([turn, depth]) => [turn, outlineItem(turn, depth, numbers.get(turn.id), onPath.has(turn.id))]);
  const choices = COLOURINGS.map((value) => h("input", { type: "radio", name: "colour", value, onchange: () => (location.hash = to({ colour: value })) }));
  const unlikely = branch.least_likely.map((position) => {
    const turn = turnAt(position);
    const [piece, logprob] = [turn.pieces[position - turn.start], turn.logprobs[position - turn.start]];
    return [position, h("a", {}, h("code", {}, JSON.stringify(piece)), ` ${logprob.toFixed(2)}`)];
  });
  const [keys, picked] = [h("p", { className: "legend" }), h("p", { className: "picked", role: "status" })];
  const tools = h(
    "div",
    { className: "tools" },
    h("div", { role: "radiogroup", ariaLabel: "Colour by" }, "Colour by", choices.map((choice) => h("label", {}, choice, choice.value))),
    keys,
    picked,
  );
  const article = h("article", { tabIndex: 0, ariaLabel: "Turns. The left and right arrow keys step through the tokens." });
  article.append(...branch.turns.map((turn) => section(turn, numbers.get(turn.id), drawer)));
  const verdict = branch.not_exported
    ? h("p", { className: "verdict held" }, `Not exported by default, because ${NOT_EXPORTED[branch.not_exported]}.`)
    : h("p", { className: "verdict" }, `${count(branch.trained)} of this branch's ${count(branch.length)} tokens train.`);
  const body = h("div", {}, verdict, h("p", { className: "unlikely" }, "Least likely:", unlikely.map(([, item]) => item)), tools, article);
  main.append(title, h("div", { className: "rollout" }, h("aside", { className: "tree", ariaLabel: "Turns and branches" }, items.map(([, item]) => item)), body));

  function describe(position) {
    const turn = turnAt(position);
    const index = position - turn?.start;
    if (!(index >= 0)) return "Pick a token to read it. The arrow keys step from one to the next.";
    const state = { t: "mask 1", e: "mask 0 here, and 1 in another branch", m: "masked" }[turn.states[index]];
    return `Token ${position}: ${JSON.stringify(turn.pieces[index])}, id ${turn.ids[index]}, logprob ${turn.logprobs[index] ?? "unknown"}, version ${versionAt(turn, index)}, ${state}`;
  }

  function reveal() {
    const position = Number(parameters.token ?? NaN);
    const token = drawer.at(position);
    article.querySelector(".chosen")?.classList.remove("chosen");
    token?.classList.add("chosen");
    picked.textContent = picked.title = describe(position);
    if (token) token.scrollIntoView({ block: "nearest" });
    else document.getElementById(`turn-${parameters.turn ?? turnAt(position)?.id}`)?.scrollIntoView();
  }

  page.follow = (given) => {
    if ((given.branch ?? page.parameters.branch ?? branch.leaf) !== branch.leaf && given.branch !== page.parameters.branch) return false;
    if (!given.branch && page.parameters.branch) return false;
    parameters = given;
    const colour = COLOURINGS.includes(given.colour) ? given.colour : COLOURINGS[0];
    body.className = `by-${colour}${branch.not_exported ? " held" : ""}`;
    for (const choice of choices) choice.checked = choice.value === colour;
    keys.replaceChildren(...legend(colour, branch, versions).flat());
    for (const [turn, item] of items) {
      // A turn that ends a branch opens that branch.
      item.href = to({ branch: onPath.has(turn.id) && !turn.status ? branch.leaf : turn.id, turn: turn.id, token: null });
      item.ariaCurrent = turn.id === given.turn ? "true" : null;
    }
    for (const [position, item] of unlikely) item.href = to({ token: position, turn: null, colour: "logprob" });
    reveal();
    return true;
  };
  page.follow(parameters);
  if (parameters.turn) main.querySelector("aside [aria-current]")?.focus({ preventScroll: true });

  // The address does not change when the same turn is clicked again, but the page may have been scrolled since.
  main.firstChild.nextSibling.addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && reveal());
  article.onclick = (event) => {
    const position = event.target.closest("[data-position]")?.dataset.position;
    if (position && getSelection().isCollapsed) location.replace(to({ token: position, turn: null }));
  };
  article.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || event.shiftKey) return;
    const wanted = Number(parameters.token ?? -1) + step;
    const turn = step > 0 ? turnAt(wanted) : branch.turns.findLast((one) => one.start <= wanted);
    if (turn) location.replace(to({ token: Math.min(Math.max(wanted, turn.start), turn.end - 1), turn: null }));
    event.preventDefault();
  };
}
