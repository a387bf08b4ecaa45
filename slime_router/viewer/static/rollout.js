import { bringIntoSight, hold } from "./anchor.js";
import { SHORT_EDGE, folded, fork, message } from "./conversation.js";
import { load } from "./data.js";
import { address, badge, clipped, count, counted, date, h, link, reward } from "./dom.js";
import { hitsOf, markedContext } from "./finding.js";
import { GAP_STEPS, LOGPROB_STEPS, TokenDrawer, VERSION_COLOURS, versionAt } from "./tokens.js";

const COLOURINGS = ["mask", "logprob", "version"];
const MOST_INDENT = 6;
const FAULTS = { infrastructure: " A worker or the router let it down.", policy: " The policy was at fault." };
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
    turn.fork && h("span", { className: "fork" }, "Fork"),
    h(
      "span",
      { className: "badges" },
      turn.status && badge(turn.status, turn.not_exported ? "held" : turn.status),
      turn.not_exported && badge("not exported", "held"),
      turn.reward !== null && badge(`reward ${reward(turn.reward)}`, "reward"),
      Object.entries(turn.parts ?? {}).map(([name, value]) => badge(`${name} ${reward(value)}`, "reward")),
      turn.flags.map((flag) => badge(flag, "flag")),
    ),
  );
  item.style.marginLeft = `${10 * Math.min(depth, MOST_INDENT)}px`;
  return item;
}

function legend(colour, branch, versions) {
  const key = (className, text) => h("span", { className }, text);
  if (colour === "version") return versions.map((version, place) => key(`v${place % VERSION_COLOURS}`, version));
  if (colour === "logprob") return [key("p0", `${LOGPROB_STEPS[0]} or more`), LOGPROB_STEPS.map((step, place) => key(`p${place + 1}`, `below ${step}`))];
  if (colour === "teacher") {
    return [key("likes", "likelier to the teacher"), key("g0", "alike"), GAP_STEPS.map((step, place) => key(`g${place + 1}`, `${-step} lower`))];
  }
  return [
    key("trained", branch.not_exported ? "trains only if asked for" : "trains"),
    key("elsewhere", "trains in another branch"),
    key("masked", "masked"),
    key("dropped", "not in this branch"),
    key("context", "context"),
  ];
}

function section(turn, numbers, drawer) {
  const facts = [date(turn.time), turn.finish_reason, turn.model, turn.agent, turn.worker].filter(Boolean).join(" · ");
  const chat = turn.messages.length > 0;
  return h(
    "section",
    { id: `turn-${turn.id}` },
    h("h3", {}, clipped(h("strong", {}, `Turn ${numbers.get(turn.id)}`), " ", turn.flags.map((flag) => badge(flag, "flag")), facts)),
    turn.fork && fork(turn.fork, numbers.get(turn.fork.before)),
    chat && h("div", { className: "conversation" }, turn.messages.map((one, place) => message(one, place === turn.messages.length - 1))),
    h("div", { className: chat ? "tokens" : "tokens alone" }, folded(turn.context, "text context", chat ? SHORT_EDGE : undefined), drawer.chunks(turn)),
  );
}

// A label such as a task's id leads to the rewards of all rollouts that have it. The runner numbers tasks within a run.
function labels(metadata) {
  const run = metadata.find(({ key }) => key === "run")?.value;
  const search = ({ key, value }) => ({ metadata: `${key}=${value}`, "metadata.run": ["task", "pass"].includes(key) ? run : null });
  const item = (one) => clipped(`${one.key}: `, one.is_plain ? link("health", search(one), one.value) : h("code", {}, one.value));
  return metadata.length > 0 && h("div", { className: "labels" }, metadata.map(item));
}

function heading(data) {
  return h(
    "div",
    {},
    h(
      "div",
      { className: "title" },
      h("h2", {}, clipped(data.session || `Rollout ${data.id}`)),
      ![null, "rewarded"].includes(data.outcome) && badge(data.outcome, "held"),
      data.group_id !== null && clipped(link("group", { name: data.group_id, rollout: data.id }, `Group ${data.group_id}`)),
    ),
    labels(data.metadata),
  );
}

function describe(turn, position) {
  const index = position - turn?.start;
  if (!(index >= 0)) return "Pick a token to read it. The arrow keys step from one to the next.";
  const state = { t: "mask 1", e: "mask 0 here, and 1 in another branch", m: "masked" }[turn.states[index]];
  const teacher = index < turn.teacher.length ? `, the teacher's ${turn.teacher[index]}` : "";
  return `Token ${position}: ${JSON.stringify(turn.pieces[index])}, id ${turn.ids[index]}, logprob ${turn.logprobs[index] ?? "unknown"}${teacher}, version ${versionAt(turn, index)}, ${state}`;
}

export async function showRollout(page) {
  const { main, signal, id } = page;
  let parameters = page.parameters;
  const data = await load(`rollouts/${id}`, { branch: parameters.branch ?? "", find: parameters.find ?? "" }, signal);
  const { branch } = data;
  if (!branch) {
    const why = data.outcome ? `This episode ${data.failed ? "failed" : "ended"} before its first turn.${FAULTS[data.fault] ?? ""}` : "It has no turn yet.";
    return main.append(heading(data), h("p", {}, why));
  }

  const numbers = new Map(data.outline.map((turn, place) => [turn.id, place + 1]));
  const onPath = new Set(branch.turns.map((turn) => turn.id));
  const versions = [...new Set(branch.turns.flatMap((turn) => turn.spans.map(([version]) => version)))];
  const colourings = branch.turns.some((turn) => turn.teacher.length) ? [...COLOURINGS, "teacher"] : COLOURINGS;
  const drawer = new TokenDrawer(versions, signal);
  const turnAt = (position) => branch.turns.find((turn) => position < turn.end);
  const to = (changes) => address(`rollouts/${id}`, { ...parameters, branch: branch.leaf, ...changes });

  const items = ordered(data.outline).map(([turn, depth]) => [turn, outlineItem(turn, depth, numbers.get(turn.id), onPath.has(turn.id))]);
  const choices = colourings.map((value) => h("input", { type: "radio", name: "colour", value, onchange: () => (location.hash = to({ colour: value })) }));
  const unlikely = branch.least_likely.map((position) => {
    const turn = turnAt(position);
    const [piece, logprob] = [turn.pieces[position - turn.start], turn.logprobs[position - turn.start]];
    return [position, h("a", {}, h("code", {}, JSON.stringify(piece)), ` ${logprob.toFixed(2)}`)];
  });
  const [keys, picked, found] = [h("p", { className: "legend" }), h("p", { className: "picked", role: "status" }), h("small", { className: "found" })];
  const sought = h("input", { type: "search", placeholder: "Find", ariaLabel: "Find in this branch. Enter goes to the next." });
  const tools = h(
    "div",
    { className: "tools" },
    h("div", { role: "radiogroup", ariaLabel: "Colour by" }, "Colour by", choices.map((choice) => h("label", {}, choice, choice.value))),
    h("div", {}, sought, found),
    keys,
    picked,
  );
  const article = h("article", { tabIndex: 0, ariaLabel: "Turns. The left and right arrow keys step through the tokens." });
  article.append(...branch.turns.map((turn) => section(turn, numbers, drawer)));
  const verdict = branch.not_exported
    ? h("p", { className: "verdict held" }, `Not exported by default, because ${NOT_EXPORTED[branch.not_exported]}.`)
    : h("p", { className: "verdict" }, `${count(branch.trained)} of this branch's ${count(branch.length)} tokens train.`);
  const body = h("div", {}, verdict, h("p", { className: "unlikely" }, "Least likely:", unlikely.map(([, item]) => item)), tools, article);
  const whole = h("div", { className: "rollout" }, h("aside", { className: "tree", ariaLabel: "Turns and branches" }, items.map(([, item]) => item)), body);
  main.append(heading(data), whole);
  const belowTools = () => tools.offsetHeight + 8;
  const sectionOf = (turnId) => document.getElementById(`turn-${turnId}`);

  // A token or a turn in the address goes before a search.
  function currentHit() {
    const hits = hitsOf(branch.turns, parameters.find);
    const number = Number(parameters.hit ?? 0) % hits.length;
    sought.value = parameters.find ?? "";
    found.textContent = !parameters.find ? "" : hits.length ? ` ${number + 1} of ${hits.length}` : " not in this branch";
    return parameters.token || parameters.turn ? null : hits[number];
  }

  function reveal() {
    const hit = currentHit();
    const position = Number(parameters.token ?? hit?.position ?? NaN);
    const token = drawer.at(position);
    article.querySelector(".chosen")?.classList.remove("chosen");
    article.querySelector(".context mark")?.replaceWith(article.querySelector(".context mark").textContent);
    token?.classList.add("chosen");
    picked.textContent = picked.title = describe(turnAt(position), position);
    if (hit && !token) sectionOf(hit.turn.id).querySelector(".context").replaceWith(markedContext(hit));
    const [target, turn] = [token ?? article.querySelector(".context mark"), sectionOf(parameters.turn ?? turnAt(position)?.id)];
    if (target) bringIntoSight(target, belowTools());
    else if (turn) hold(turn, belowTools());
  }

  page.follow = (given, isFirst) => {
    if ((given.branch ?? page.parameters.branch ?? branch.leaf) !== branch.leaf && given.branch !== page.parameters.branch) return false;
    if (!given.branch && page.parameters.branch) return false;
    const hasMoved = isFirst || ["token", "turn", "find", "hit"].some((name) => given[name] !== parameters[name]);
    // Another colouring can change the height of every line.
    const chosen = article.querySelector(".chosen");
    const isInSight = chosen && chosen.getBoundingClientRect().top > 0 && chosen.getBoundingClientRect().top < innerHeight;
    const anchor = !hasMoved && scrollY > 0 && (isInSight ? chosen : drawer.firstBelow(belowTools()));
    const top = anchor && anchor.getBoundingClientRect().top;
    parameters = given;
    const colour = colourings.includes(given.colour) ? given.colour : COLOURINGS[0];
    body.className = `by-${colour}${branch.not_exported ? " held" : ""}`;
    for (const choice of choices) choice.checked = choice.value === colour;
    keys.replaceChildren(...legend(colour, branch, versions).flat());
    for (const [turn, item] of items) {
      // A turn that ends a branch opens that branch.
      item.href = to({ branch: onPath.has(turn.id) && !turn.status ? branch.leaf : turn.id, turn: turn.id, token: null });
      item.ariaCurrent = turn.id === given.turn ? "true" : null;
    }
    for (const [position, item] of unlikely) item.href = to({ token: position, turn: null, colour: "logprob" });
    if (hasMoved) reveal();
    else if (anchor) hold(anchor, top);
    return true;
  };
  page.follow(parameters, true);
  if (parameters.turn) main.querySelector("aside [aria-current]")?.focus({ preventScroll: true });

  // The address does not change when the same turn is clicked again, but the page may have been scrolled since.
  whole.addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && reveal());
  article.onclick = (event) => {
    const position = event.target.closest("[data-position]")?.dataset.position;
    if (position && getSelection().isCollapsed) location.replace(to({ token: position, turn: null }));
  };
  sought.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    const hit = sought.value === parameters.find ? Number(parameters.hit ?? 0) + 1 : null;
    location.replace(to({ find: sought.value, hit, token: null, turn: null }));
  };

  // Without a chosen token, the keys begin at the first that is in sight.
  function step(event) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || event.altKey || event.shiftKey || event.metaKey || event.target.matches("input")) return;
    const from = new URLSearchParams(location.hash.split("?")[1]).get("token") ?? article.querySelector(".chosen")?.dataset.position;
    const wanted = from ? Number(from) + direction : Number(drawer.firstBelow(belowTools())?.dataset.position ?? 0);
    const turn = direction > 0 || !from ? turnAt(wanted) : branch.turns.findLast((one) => one.start <= wanted);
    if (turn) location.replace(to({ token: Math.min(Math.max(wanted, turn.start), turn.end - 1), turn: null }));
    event.preventDefault();
  }
  addEventListener("keydown", step, { signal });
}
