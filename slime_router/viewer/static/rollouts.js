import { load, pause, report } from "./data.js";
import { address, badge, clipped, count, date, dim, h, link, named, reward, row, table, words } from "./dom.js";

const PAGE = 50;
const STATUSES = ["completed", "truncated", "aborted", "trimmed", "abandoned", "failed"];
const FLAGS = ["malformed_call", "continuation_refused", "forked", "image_left_out", "instructions_changed", "client_left", "raw_logprobs", "attachment_left_out", "greedy", "grammar"];
const COLUMNS = [["Rollout"], ["Group"], ["Time", "time"], ["Reward", "reward"], ["Status"], ["Version", "version"], ["Turns", "turns"], ["Length", "length"], ["How it ends"]];
const OUTCOMES = ["rewarded", "timeout", "overflow", "failed"];
const TIMES = ["since", "until"];
const MOST_ARRIVED_MEANWHILE = 2000;

// What the form holds now, with the parameters that it has no field for.
function typed(element, parameters) {
  const given = { ...parameters, rewarded: null, ...Object.fromEntries(new FormData(element)) };
  for (const name of TIMES) given[name] &&= new Date(given[name]).getTime() / 1000;
  return given;
}

function form(parameters, onSubmit) {
  const label = (title, ...controls) => h("label", {}, h("span", {}, title), h("span", {}, controls));
  const input = (name, properties = {}) => {
    const given = parameters[name] ?? "";
    return h("input", { name, value: given && TIMES.includes(name) ? date(given).replace(" ", "T") : given, ...properties });
  };
  const select = (name, options) =>
    h("select", { name }, ["", ...options].map((value) => h("option", { value, selected: value === parameters[name] }, words(value) || "any")));
  const range = (title, name) =>
    label(title, ...["min", "max"].map((end) => input(`${end}_${name}`, { type: "number", step: "any", placeholder: end, ariaLabel: `${end} ${name}` })));
  const element = h(
    "form",
    {},
    label("Name or text", input("text", { type: "search" })),
    label("Group", input("group")),
    label("Status", select("status", STATUSES)),
    label("Outcome", select("outcome", OUTCOMES)),
    label("Flag", select("flag", FLAGS)),
    label("Version", input("version", { size: 6 })),
    label("Newest version", input("newest", { size: 10 })),
    label("Model", input("model")),
    label("Metadata", input("metadata", { placeholder: "key=value" })),
    range("Reward", "reward"),
    range("Length", "length"),
    label("From", input("since", { type: "datetime-local", step: 1 })),
    label("Until", input("until", { type: "datetime-local", step: 1 })),
    h("label", { className: "inline" }, input("rewarded", { type: "checkbox", value: "true", checked: !!parameters.rewarded }), "rewarded"),
    h("button", {}, "Search"),
    Object.keys(parameters).length > 0 && link("rollouts", {}, "Clear"),
  );
  element.onsubmit = (event) => {
    event.preventDefault();
    onSubmit(typed(element, parameters));
  };
  return element;
}

function heading(parameters, [title, sort]) {
  if (!sort) return title;
  const isChosen = (parameters.sort ?? "time") === sort;
  const ascending = isChosen && !parameters.ascending;
  const element = link("rollouts", { ...parameters, sort, ascending }, title, isChosen && (parameters.ascending ? " ▲" : " ▼"));
  element.onclick = () => (element.href = address("rollouts", { ...typed(document.forms[0], parameters), sort, ascending }));
  return element;
}

function rewards({ least_reward: least, most_reward: most }) {
  if (least === null) return null;
  return clipped(least === most ? reward(least) : `${reward(least, [most])} to ${reward(most, [least])}`);
}

const isItsName = (one, text) => text && (one.id === text || [one.session, one.group_id].some((name) => name?.toLowerCase().includes(text.toLowerCase())));

const line = (one, find) =>
  row(
    clipped(Object.assign(link(`rollouts/${one.id}`, { find: isItsName(one, find) ? null : find }, named(one.session || one.id)), { className: "rollout-link", id: one.id })),
    one.group_id === null ? null : clipped(link("group", { name: one.group_id, rollout: one.id }, named(one.group_id))),
    date(one.time),
    rewards(one),
    h(
      "div",
      { className: "wraps" },
      !one.train && badge("evaluation"),
      [...new Set([...one.statuses, one.outcome])].filter((name) => name && name !== "rewarded").map((name) => badge(name)),
      one.flags.map((name) => badge(name, "flag")),
    ),
    clipped(one.versions.join(", ")),
    count(one.turns),
    count(one.length),
    clipped(h("span", { className: "dim" }, one.preview)),
  );

export async function showRollouts(page) {
  const { main, signal } = page;
  let parameters, search;
  const results = h("div");

  // The row that the reader left by is kept with this place in the browser's history.
  results.onclick = (event) => {
    const clicked = event.target.closest("tbody tr")?.querySelector(".rollout-link");
    if (clicked) history.replaceState({ id: clicked.id, top: clicked.getBoundingClientRect().top, rows: results.querySelectorAll("tbody tr").length }, "");
  };

  // One search, which reads on until it has a page: a search of texts answers in parts.
  async function run(left) {
    const [body, note, more] = [h("tbody"), Object.assign(dim("Searching…"), { role: "status" }), h("button", { hidden: true }, "Show more")];
    const [mine, shown] = [(search = {}), new Map()];
    const lineOf = (one) => line(one, parameters.text?.trim());
    let after = "";
    const hadFocus = results.contains(document.activeElement);
    results.replaceChildren(note, table("rollouts", COLUMNS.map((column) => heading(parameters, column)), body), more);
    if (hadFocus) results.querySelector(`th:nth-child(${1 + COLUMNS.findIndex(([, sort]) => sort === (parameters.sort ?? "time"))}) a`)?.focus();

    // One that has the very name comes with the first answer, wherever its place is.
    function add(one) {
      if (shown.has(one.id)) return;
      const next = [...shown.values()].filter(([other]) => one.key > other.key || (one.key === other.key && one.id > other.id));
      const element = lineOf(one);
      body.insertBefore(element, next.map(([, line]) => line).sort((first, second) => first.rowIndex - second.rowIndex)[0] ?? null);
      shown.set(one.id, [one, element]);
    }

    async function read(isEnough) {
      more.hidden = true;
      while (!isEnough() && after !== null) {
        const data = await load("rollouts", { ...parameters, after }, signal).catch((error) => {
          note.textContent = "The search failed.";
          throw error;
        });
        if (search !== mine) return;
        if (data.pending && !after) {
          body.replaceChildren(...data.rollouts.map(lineOf));
          await pause(500);
          continue;
        }
        if (!shown.size) body.replaceChildren();
        [...data.rollouts, ...data.named].forEach(add);
        after = data.after;
        const among = parameters.text ? `that mention it, among ${count(data.count)}` : `of ${count(data.count)}`;
        note.textContent = `${count(shown.size)} ${among} rollouts${after && !isEnough() ? "; still searching…" : ""}`;
      }
      if (!shown.size) note.textContent = "No rollout matches.";
      more.hidden = after === null;
    }
    more.onclick = () => {
      const enough = shown.size + PAGE;
      read(() => shown.size >= enough).catch(report);
    };
    const rows = Math.max(left?.rows ?? 0, PAGE);
    await read(() => shown.size >= rows && (!left || shown.has(left.id) || shown.size >= rows + MOST_ARRIVED_MEANWHILE));
    const place = search === mine && left && document.getElementById(left.id);
    if (place) {
      place.focus({ preventScroll: true });
      scrollBy(0, place.getBoundingClientRect().top - left.top);
    }
  }

  function submit(given) {
    const target = address("rollouts", given);
    if (target === address("rollouts", parameters)) run().catch(report);
    else location.hash = target;
  }

  page.follow = (given) => {
    parameters = given;
    const focused = document.activeElement.closest("form") && [...document.forms[0].elements].indexOf(document.activeElement);
    const fresh = form(parameters, submit);
    if (document.forms[0]) document.forms[0].replaceWith(fresh);
    else main.append(fresh, results);
    fresh.elements[focused ?? -1]?.focus();
    run(history.state).catch(report);
    return true;
  };
  page.follow(page.parameters);
}
