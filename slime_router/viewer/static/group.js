import { keepDrawing } from "./data.js";
import { badge, clipped, count, counted, date, dim, figure, h, link, named, reward } from "./dom.js";

const REFRESH_MS = 5000;
const STATES = {
  open: "It is not complete, so it has no advantages yet.",
  incomplete: "Its name was used again before it was complete, so it does not train.",
  overfull: "Its name has more members than a group has, so its reader gets an error.",
  late: "This rollout finished after its group had been given up, so it does not train.",
};

const signed = (value) => (value > 0 ? "+" : "") + figure(value);

function parting(one, place) {
  if (place === 0) return "The first here.";
  if (one.is_same) return "The same tokens as the first.";
  return one.own ? `Parts from the first at token ${count(one.parts_at)}.` : "It has only tokens that the first has too, but fewer.";
}

function member(one, place, { common, members }) {
  const advantages = one.advantages.map((value) => [" ", h("strong", { className: `advantage ${value < 0 ? "loses" : "wins"}` }, signed(value))]);
  return h(
    "section",
    { className: "member" },
    clipped(link(`rollouts/${one.id}`, { branch: one.leaf, token: one.own ? one.parts_at : null }, named(one.session || one.id))),
    h(
      "p",
      {},
      one.reward === null ? "No reward" : ["Reward ", h("strong", { className: "reward" }, reward(one.reward, members.map((other) => other.reward)))],
      advantages.length > 0 && [", advantage", advantages],
    ),
    h("p", {}, one.statuses.map((name) => badge(name)), one.flags.map((name) => badge(name, "flag"))),
    h("small", {}, `${counted(one.turns, "turn")}, ${counted(one.length, "token")}. `, one.length > 0 && parting(one, place)),
    h("div", { className: "text" }, one.parts_at > common && h("span", { className: "dim" }, one.as_the_best), h("mark", {}, one.own.slice(0, 12)), one.own.slice(12)),
  );
}

function standing({ use, size }) {
  if (!use) return "The store no longer knows which of these were one group, so they have no advantages here.";
  if (use.result) return use.result === "taken" ? "A trainer has taken it." : `A trainer skipped it as ${use.result}.`;
  if (size === null && !use.is_declared) return "No trainer has read groups here, so these are all the rollouts with this name.";
  return STATES[use.state] ?? "It is complete, and no trainer has read it.";
}

function otherUses(name, { use, uses }) {
  const item = (one) => [" ", one.time === use?.time ? h("strong", {}, date(one.time)) : link("group", { name, rollout: one.rollout }, date(one.time))];
  return uses.length > 1 && h("p", { className: "uses" }, "The latest groups of this name:", uses.filter((one) => one.members).map(item));
}

const group = (name) => (data) => [
  h("h2", {}, `Group ${name}`),
  otherUses(name, data),
  !data.members.length && h("p", {}, "No rollout has this group."),
  data.members.length > 0 && [
    dim(
      data.count > data.members.length ? `The best and the worst ${data.members.length / 2} of ${count(data.count)} rollouts` : counted(data.count, "rollout"),
      data.mean !== null && `, with a mean reward of ${reward(data.mean)}`,
      `. ${standing(data)} `,
      link("health", { group: name }, "This name over the run"),
    ),
    data.common > 0 && h("section", { className: "card" }, h("h3", {}, `All share their first ${count(data.common)} tokens, which end:`), h("div", { className: "text dim" }, data.before)),
    h("div", { className: "members" }, data.members.map((one, place) => member(one, place, data))),
  ],
];

export const showGroup = ({ main, signal, parameters: { name = "", ...more } }) => keepDrawing(main, signal, "group", { name, ...more }, group(name), REFRESH_MS);
