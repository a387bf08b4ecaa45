// Keeping an element at its place on the screen. Tokens are drawn as they come near, which moves all that follows them.

const READERS_MOVES = ["wheel", "touchstart", "pointerdown", "keydown"];
const FRAMES = 120;

let holding = null;
for (const name of READERS_MOVES) addEventListener(name, () => (holding = null), { capture: true, passive: true });

export function hold(element, top) {
  const mine = (holding = {});
  let left = FRAMES;
  const step = () => {
    if (holding !== mine || !element.isConnected) return;
    const off = element.getBoundingClientRect().top - top;
    const before = scrollY;
    if (Math.abs(off) > 1) scrollBy(0, off);
    left = scrollY === before ? left - 1 : FRAMES;
    if (left > 0) requestAnimationFrame(step);
  };
  step();
}

// It stays where it is if that is in sight, below `least`.
export function bringIntoSight(element, least) {
  const { top, bottom } = element.getBoundingClientRect();
  hold(element, top >= least && Math.min(bottom, top + 40) <= innerHeight ? top : (least + innerHeight) / 2);
}
