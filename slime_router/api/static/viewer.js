import { report } from "./dom.js";
import { showOverview } from "./overview.js";
import { showRollout } from "./rollout.js";
import { showRollouts } from "./rollouts.js";

let leaving = new AbortController();

function route() {
  leaving.abort();
  leaving = new AbortController();
  const [path, query] = location.hash.split("?");
  const [, section, id] = path.split("/");
  const main = document.querySelector("main");
  main.replaceChildren();
  document.querySelectorAll("nav a").forEach((link, index) => link.classList.toggle("current", index === +!!section));
  const show = id ? showRollout : section ? showRollouts : showOverview;
  show(main, leaving.signal, id ?? new URLSearchParams(query)).catch(report);
}

addEventListener("hashchange", route);
route();
