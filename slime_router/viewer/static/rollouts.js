import { load, pause, report } from "./data.js";
import { address, badge, clipped, count, date, figure, h, link, row, table, words } from "./dom.js";

const PAGE = 50;
const STATUSES = ["completed", "truncated", "aborted", "trimmed", "abandoned", "failed"];
const FLAGS = ["malformed_call", "continuation_refused", "forked", "image_left_out", "instructions_changed", "client_left", "raw_logprobs", "attachment_left_out"];
const COLUMNS = [["Rollout"], ["Group"], ["Time", "time"], ["Reward", "reward"], ["Status"], ["Version", "version"], ["Turns", "turns"], ["Length", "length"], ["How it ends"]];
const TIMES = ["since", "until"];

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
    label("Flag", select("flag", FLAGS)),
    label("Version", input("version", { size: 6 })),
    label("Model", input("model")),
    label("Metadata", input("metadata", { placeholder: "key=value" })),
    range("Reward", "reward"),
    range("Length", "length"),
    label("From", input("since", { type: "datetime-local", step: 1 })),
    label("Until", input("until", { type: "datetime-local", step: 1 })),
    h("label", { className: "inline" }, input("rewarded", { type: "checkbox", value: "true", checked: !!parameters.rewarded }), "rewarded"),
    h("button", {}, "Search"),
  );
  element.onsubmit = (event) => {
    event.preventDefault();
    const given = Object.fromEntries(new FormData(element));
    for (const name of TIMES) given[name] &&= new Date(given[name]).getTime() / 1000;
    onSubmit({ ...given, sort: parameters.sort, ascending: parameters.ascending });
  };
  return element;
}

function heading(parameters, [title, sort]) {
  if (!sort) return title;
  const isChosen = (parameters.sort ?? "time") === sort;
  const ascending = isChosen && !parameters.ascending;
  return link("rollouts", { ...parameters, sort, ascending }, title, isChosen && (parameters.ascending ? " ▲" : " ▼"));
}

function reward({ least_reward: least, most_reward: most }) {
  if (least === null) return null;
  return clipped(least === most ? figure(least) : `${figure(least)} to ${figure(most)}`);
}

const line = (one) =>
  row(
    clipped(Object.assign(link(`rollouts/${one.id}`, {}, one.session || one.id), { className: "rollout-link" })),
    one.group_id === null ? null : clipped(link("group", { name: one.group_id }, one.group_id)),
    date(one.time),
    reward(one),
    clipped(!one.train && badge("evaluation"), one.statuses.map((name) => badge(name)), one.flags.map((name) => badge(name, "flag"))),
    clipped(one.versions.join(", ")),
    count(one.turns),
    count(one.length),
    clipped(h("span", { className: "dim" }, one.preview)),
  );

export async function showRollouts(page) {
  const { main, signal } = page;
  let parameters, search;
  const results = h("div");

  // One search, which reads on until it has a page: a search of texts answers in parts.
  async function run() {
    const [body, note, more] = [h("tbody"), h("p", { className: "dim", role: "status" }, "Searching…"), h("button", { hidden: true }, "Show more")];
    const [mine, shown] = [(search = {}), new Set()];
    let after = "";
    const hadFocus = results.contains(document.activeElement);
    results.replaceChildren(note, table("rollouts", COLUMNS.map((column) => heading(parameters, column)), body), more);
    if (hadFocus) results.querySelector(`th:nth-child(${1 + COLUMNS.findIndex(([, sort]) => sort === (parameters.sort ?? "time"))}) a`)?.focus();

    async function read() {
      more.hidden = true;
      for (const enough = shown.size + PAGE; shown.size < enough && after !== null; ) {
        const data = await load("rollouts", { ...parameters, after }, signal);
        if (search !== mine) return;
        if (data.pending && !after) {
          body.replaceChildren(...data.rollouts.map(line));
          await pause(500);
          continue;
        }
        if (!shown.size) body.replaceChildren();
        for (const one of [...data.named, ...data.rollouts]) if (!shown.has(one.id) && shown.add(one.id)) body.append(line(one));
        after = data.after;
        const among = parameters.text ? `that mention it, among ${count(data.count)}` : `of ${count(data.count)}`;
        note.textContent = `${count(shown.size)} ${among} rollouts${after && shown.size < enough ? "; still searching…" : ""}`;
      }
      if (!shown.size) note.textContent = "No rollout matches.";
      more.hidden = after === null;
    }
    more.onclick = () => read().catch(report);
    await read();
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
    run().catch(report);
    return true;
  };
  page.follow(page.parameters);
}
