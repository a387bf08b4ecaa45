// Asking the router, and saying so when it does not answer.

import { clock, count } from "./dom.js";

const HEARTBEAT_MS = 2000;
const SILENCE_MS = 8000;

const show = (id, text) => Object.assign(document.getElementById(id), { hidden: !text, textContent: text || "" });

export const pause = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

export function report(error) {
  // A TypeError from fetch is a router that is away, which the heartbeat reports.
  if (error?.name === "AbortError" || error?.unanswered) return;
  show("error", error?.message);
}

export async function load(path, parameters, signal) {
  // From the origin, since a URL that holds a key cannot be fetched.
  const url = `${location.origin}/ui/data/${path}?${new URLSearchParams(parameters)}`;
  const response = await fetch(url, { signal }).catch((error) => Promise.reject(Object.assign(error, { unanswered: true })));
  const content = await response.json();
  if (!response.ok) throw new Error(content.error.message);
  report(null);
  show("pending", content.pending > 0 && `Still reading ${count(content.pending)} rollouts, so this page is not complete yet.`);
  return content;
}

// Draws now, and again every so often. Without `every`, only until the catalog is complete.
export async function keepDrawing(main, signal, path, parameters, draw, every) {
  let shown = "";
  while (!signal.aborted) {
    const data = await load(path, parameters, signal).catch(report);
    const json = JSON.stringify(data);
    // Drawing again would take the focus or a selection away.
    const inUse = shown && (main.contains(document.activeElement) || !getSelection().isCollapsed) && every;
    if (data && json !== shown && !inUse && !signal.aborted) {
      main.replaceChildren(...draw(data).flat().filter(Boolean));
      shown = json;
    }
    if (data && !data.pending && !every) return;
    await pause(data?.pending ? 500 : (every ?? HEARTBEAT_MS));
  }
}

export async function heartbeat() {
  let heard = Date.now() / 1000;
  for (;;) {
    try {
      await fetch(`${location.origin}/health`, { signal: AbortSignal.timeout(SILENCE_MS) });
      heard = Date.now() / 1000;
      show("offline", "");
    } catch {
      show("offline", `The router has not answered since ${clock(heard)}, so these figures are old.`);
    }
    document.body.classList.toggle("old", !document.getElementById("offline").hidden);
    await pause(HEARTBEAT_MS);
  }
}
