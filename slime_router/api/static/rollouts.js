import { badge, clock, count, h, load, report, row, table } from "./dom.js";

const STATUSES = ["completed", "truncated", "aborted", "trimmed", "abandoned"];
const HEADINGS = ["Rollout", "Last turn", "Turns", "Trajectories", "Tokens", "Versions", "Status", "Reward", "Last reply"];

function filters(query) {
  const options = STATUSES.map((status) => h("option", { selected: status === query.get("status") }, status));
  const form = h(
    "form",
    {},
    h("input", { type: "search", name: "text", placeholder: "Session, group or text", value: query.get("text") ?? "" }),
    h("select", { name: "status", ariaLabel: "Status" }, h("option", { value: "" }, "any status"), options),
    h("label", {}, h("input", { type: "checkbox", name: "rewarded", checked: query.has("rewarded") }), "rewarded"),
    h("button", {}, "Search"),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    location.hash = `#/rollouts?${new URLSearchParams(new FormData(form))}`;
  };
  return form;
}

const summary = (rollout) =>
  row(
    h("a", { href: `#/rollouts/${rollout.id}` }, rollout.session || rollout.id),
    clock(rollout.time),
    count(rollout.turns),
    count(rollout.trajectories),
    count(rollout.tokens),
    rollout.versions.join(", "),
    rollout.statuses.map((status) => badge(status)),
    rollout.reward,
    h("span", { className: "preview" }, rollout.preview),
  );

export async function showRollouts(main, signal, query) {
  const body = h("tbody");
  const none = h("p", { className: "dim", hidden: true }, "No rollout matches.");
  const older = h("button", { hidden: true, onclick: () => next().catch(report) }, "Look at older rollouts");

  async function next() {
    older.hidden = true;
    const page = await load(`rollouts?${query}`, signal);
    body.append(...page.rollouts.map(summary));
    query.set("before", page.before);
    older.hidden = !page.before;
    none.hidden = body.rows.length > 0;
  }

  main.append(filters(query), table(HEADINGS, body), none, older);
  await next();
}
