// The clock and the controls. This comes last of the scripts, which page.html joins into one module.

const record = JSON.parse(byId("record").textContent);
const look = JSON.parse(byId("look").textContent);
const lastTick = record.frames.length - 1;
const board = new Board(byId("board"), record, look);
const chart = new Chart(byId("chart"), record, look);
const inspector = new Inspector(record, look, select);
const glides = !matchMedia("(prefers-reduced-motion: reduce)").matches;

let tick = 0;
let selected = null;
let following = true; // a zoomed map keeps the selected unit in its middle, until it is dragged
let playing = false;
let arrived = 1; // how far the units have glided from where they stood in the tick before
let animation = 0;

function drawBoard() {
  const spot = following && selected !== null && board.unitSpot(selected, tick, arrived);
  if (spot) board.centre(...spot);
  board.draw(tick, arrived, selected);
}

function events() {
  if (!tick) return "The start.";
  const [before, now] = [record.frames[tick - 1].world, record.frames[tick].world];
  const count = (test) => before.energy.filter((energy, unit) => energy && test(unit)).length;
  const ate = (unit, fed) => now.meal_colour[unit] && !now.meal_age[unit] && now.meal_fed[unit] === fed;
  const happened = [
    [count((unit) => ate(unit, true)), "fed"],
    [count((unit) => ate(unit, false)), "poisoned"],
    [count((unit) => now.said[unit]), "spoke"],
    [look.scenes[tick].attackers.length, "attacked"],
    [count((unit) => !now.energy[unit]), "died"],
  ].flatMap(([units, verb]) => (units ? [`${units} ${verb}`] : []));
  if (before.toxic !== now.toxic) happened.push("the colours swapped");
  return `In this tick: ${happened.join(", ") || "nothing of note"}.`;
}

function show() {
  const { toxic } = record.frames[tick].world;
  byId("toxic").textContent = toxic === "red" ? "Red is toxic" : "Blue is toxic";
  byId("toxic").style.background = look.colours[toxic];
  byId("tint").style.background = look.colours[toxic === "red" ? "blue" : "red"];
  byId("tick").textContent = `${tick} / ${lastTick}`;
  byId("scrub").value = tick;
  byId("play").textContent = playing ? "Pause" : "Play";
  byId("events").textContent = events();
  byId("zoom-out").disabled = !board.zoomed;
  byId("zoom-in").disabled = board.span <= board.narrowest;
  byId("board").classList.toggle("zoomed", board.zoomed);
  byId("legend").classList.toggle("roomy", board.roomy);
  for (const counts of [".living", "#tally b"]) {
    document.querySelectorAll(counts).forEach((cell, team) => (cell.textContent = look.scenes[tick].living[team]));
  }
  inspector.show(selected, tick);
  chart.draw(tick);
  drawBoard();
}

/** Pause, on a tick. */
function seek(wanted) {
  cancelAnimationFrame(animation);
  [tick, playing, arrived] = [clamp(wanted, 0, lastTick), false, 1];
  show();
}

function togglePlay() {
  if (playing) return seek(tick);
  let began = -Infinity;
  if (tick === lastTick) [tick, began] = [0, performance.now()];
  playing = true;
  const advance = (now) => {
    const elapsed = ((now - began) / 1000) * byId("speed").value; // in ticks
    if (elapsed < 1) {
      arrived = glides && tick ? 1 - (1 - clamp(elapsed / 0.6, 0, 1)) ** 2 : 1;
      drawBoard();
    } else if (tick < lastTick) {
      [tick, began, arrived] = [tick + 1, now, glides ? 0 : 1];
      show();
    } else {
      return seek(tick);
    }
    animation = requestAnimationFrame(advance);
  };
  animation = requestAnimationFrame(advance);
  show();
}

function select(unit) {
  [selected, following] = [unit, true];
  show();
}

function selectNext(direction) {
  const living = record.frames[tick].world.energy.flatMap((energy, unit) => (energy ? [unit] : []));
  if (direction < 0) living.reverse();
  select(living.find((unit) => selected !== null && (unit - selected) * direction > 0) ?? living[0] ?? null);
}

function zoom(factor) {
  board.zoom(factor);
  show();
}

byId("play").onclick = togglePlay;
byId("back").onclick = () => seek(tick - 1);
byId("forward").onclick = () => seek(tick + 1);
byId("zoom-in").onclick = () => zoom(2);
byId("zoom-out").onclick = () => zoom(0.5);
byId("scrub").oninput = ({ target }) => seek(target.valueAsNumber);
byId("unit").onchange = ({ target }) => select(target.value === "" ? null : Number(target.value));
byId("chart").onclick = ({ offsetX }) => seek(chart.tickAt(offsetX));
byId("chart").onmousemove = ({ buttons, offsetX }) => {
  if (buttons === 1) seek(chart.tickAt(offsetX));
};

// A press on the map is a click unless it travels, and then it drags a zoomed map.
let press = null;
byId("board").onpointerdown = ({ clientX: x, clientY: y, pointerId, target }) => {
  press = { x, y, dragged: false };
  target.setPointerCapture(pointerId);
};
byId("board").onpointermove = ({ clientX: x, clientY: y, buttons }) => {
  if (!press || !buttons || !board.zoomed) return;
  if (!press.dragged && Math.hypot(x - press.x, y - press.y) < 6) return;
  board.pan(x - press.x, y - press.y);
  [press, following] = [{ x, y, dragged: true }, false];
  drawBoard();
};
byId("board").onclick = ({ offsetX, offsetY }) => {
  if (!press?.dragged) select(board.unitAt(offsetX, offsetY, tick, arrived));
  press = null;
};

const KEYS = {
  " ": togglePlay,
  arrowleft: (stride) => seek(tick - stride),
  arrowright: (stride) => seek(tick + stride),
  home: () => seek(0),
  end: () => seek(lastTick),
  n: () => selectNext(1),
  p: () => selectNext(-1),
  escape: () => select(null),
  "+": () => zoom(2),
  "=": () => zoom(2),
  "-": () => zoom(0.5),
};
addEventListener("keydown", (event) => {
  const action = KEYS[event.key.toLowerCase()];
  const taken = event.key === " " && event.target.matches("button, summary, select"); // it works the control
  if (!action || taken || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action(event.shiftKey ? 10 : 1);
});
// A button that kept the focus after a mouse click would take Space away from play and pause.
addEventListener("click", ({ detail, target }) => detail && target.closest("button, summary")?.blur());
addEventListener("resize", show);
show();
