const FRAME_MS = 1200;
const byId = (id) => document.getElementById(id);
const list = byId("turns");
const turns = [...list.children];
const last = turns.length - 1;
let frame = 0;
let timer = null;

function show(wanted) {
  frame = Math.max(0, Math.min(last, wanted));
  byId("scrub").value = frame;
  for (const part of document.querySelectorAll("[data-frame]")) {
    part.toggleAttribute("hidden", Number(part.dataset.frame) !== frame);
  }
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const turn = turns[frame];
  turn.setAttribute("aria-current", "step");
  // Only the list scrolls, so that the map stays in sight on a phone.
  const lowest = turn.offsetTop + turn.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(turn.offsetTop, Math.max(list.scrollTop, lowest));
  if (frame === last) pause();
}

function pause() {
  clearInterval(timer);
  timer = null;
  byId("play").textContent = "Play";
}

function playOrPause() {
  if (timer !== null) return pause();
  if (frame === last) show(0);
  timer = setInterval(() => show(frame + 1), FRAME_MS);
  byId("play").textContent = "Pause";
}

function jump(wanted) {
  pause();
  show(wanted);
}

byId("play").onclick = playOrPause;
byId("back").onclick = () => jump(frame - 1);
byId("forward").onclick = () => jump(frame + 1);
byId("scrub").oninput = (event) => jump(Number(event.target.value));
turns.forEach((turn, number) => (turn.onclick = () => jump(number)));
document.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (step) jump(frame + step);
  else if (event.key === " " && event.target.tagName !== "BUTTON") playOrPause();
  else return;
  event.preventDefault();
};
show(0);
