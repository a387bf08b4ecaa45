import { keepDrawing } from "./data.js";
import { badge, clipped, count, counted, figure, h, link } from "./dom.js";

const signed = (value) => (value > 0 ? "+" : "") + figure(value);

function member(one, place, { common }) {
  const isSame = place > 0 && !one.own && one.length > 0;
  const parting = place === 0 ? "The best" : isSame ? "The same tokens as the best" : `Parts from the best at token ${count(one.parts_at)}`;
  return h(
    "section",
    { className: "member" },
    clipped(link(`rollouts/${one.id}`, { branch: one.leaf, token: one.own ? one.parts_at : null }, one.session || one.id)),
    h(
      "p",
      {},
      one.reward === null ? "No reward" : ["Reward ", h("strong", { className: "reward" }, figure(one.reward))],
      one.advantage !== null && [", advantage ", h("strong", { className: `advantage ${one.advantage < 0 ? "loses" : "wins"}` }, signed(one.advantage))],
    ),
    h("p", {}, one.statuses.map((name) => badge(name)), one.flags.map((name) => badge(name, "flag"))),
    h("small", {}, `${counted(one.turns, "turn")}, ${counted(one.length, "token")}. `, one.length > 0 && `${parting}.`),
    h("div", { className: "text" }, one.parts_at > common && h("span", { className: "dim" }, one.as_the_best), h("mark", {}, one.own.slice(0, 12)), one.own.slice(12)),
  );
}

const group = (name) => (data) => [
  h("h2", {}, `Group ${name}`),
  !data.members.length && h("p", {}, data.pending ? "Looking…" : "No rollout has this group."),
  data.members.length > 0 && [
    h(
      "p",
      { className: "dim" },
      data.count > data.members.length ? `The latest ${data.members.length} of ${count(data.count)} rollouts` : counted(data.count, "rollout"),
      data.mean !== null && `, with a mean reward of ${figure(data.mean)}`,
      ". ",
      link("rollouts", { group: name }, "As a list"),
    ),
    data.common > 0 && h("section", { className: "card" }, h("h3", {}, `All share their first ${count(data.common)} tokens, which end:`), h("div", { className: "text dim" }, data.before)),
    h("div", { className: "members" }, data.members.map((one, place) => member(one, place, data))),
  ],
];

export const showGroup = ({ main, signal, parameters: { name = "" } }) => keepDrawing(main, signal, "group", { name }, group(name));
