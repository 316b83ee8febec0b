// The controls and the side panel. Whatever a player wrote goes in as text, never as markup.
const PLAY_MS = 1200;
const SEASONS = { S: "Spring", F: "Fall", W: "Winter" };
const TYPES = { M: "movement", R: "retreats", A: "adjustments" };
const byId = id => document.getElementById(id);
const last = record.phases.length - 1;
let shown = 0, followed = null, timer = null;

function titled(name) {
  return name.charAt(0).toUpperCase() + name.slice(1).toLowerCase();
}

function failures(phase, order) {
  return phase.results?.[order.split(" ", 2).join(" ")] ?? [];
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function powerName(name) {
  const node = element("span", "power", titled(name));
  if (Object.hasOwn(look.colours, name.toUpperCase())) node.style.color = look.colours[name.toUpperCase()];
  return node;
}

function fill(id, nodes, otherwise) {
  byId(id).replaceChildren(...(nodes.length ? [] : [element("div", "quiet", otherwise)]));
  for (const node of nodes) byId(id).append(node);
}

function concerns(...names) {
  return !followed || names.some(name => [followed, "GLOBAL", "ALL"].includes(name.toUpperCase()));
}

function standing(state, power) {
  const button = element("button", "", powerName(power));
  button.setAttribute("aria-pressed", followed === power);
  button.onclick = () => {
    followed = followed === power ? null : power;
    show(shown);
  };
  const counts = [state.centers, state.units].map(table => element("td", "", String(table[power]?.length ?? 0)));
  return element("tr", followed === power ? "followed" : "", element("td", "", button), ...counts);
}

function orderLines(phase, power) {
  const line = (text, why) => element("div", "order", text, why ? element("span", "failed", ` ${why}`) : "");
  const orders = phase.orders?.[power] ?? [];
  const unordered = (phase.state.units[power] ?? [])
    .filter(unit => unit.startsWith("*") === phase.name.endsWith("R"))
    .map(unit => unit.replace("*", ""))
    .filter(unit => failures(phase, unit).includes("disband") && !orders.some(order => order.startsWith(unit)));
  return [
    ...orders.map(order => line(order, failures(phase, order).join(", "))),
    ...unordered.map(unit => line(unit, "no order: disbanded")),
    ...(phase.refused ?? []).filter(each => each.power === power).map(each => line(each.order, `refused: ${each.reason}`)),
  ];
}

function show(number) {
  shown = Math.max(0, Math.min(last, number));
  const phase = record.phases[shown], { name } = phase, powers = Object.keys(look.colours);
  const season = SEASONS[name[0]];
  byId("title").textContent = season ? `${season} ${name.slice(1, -1)} ${TYPES[name.at(-1)]}` : "The final position";
  byId("count").textContent = `${shown + 1} of ${last + 1}`;
  byId("slider").value = shown;
  drawPhase(byId("map"), phase, followed);
  byId("standings").replaceChildren(...powers.map(power => standing(phase.state, power)));

  const sections = powers.filter(power => concerns(power)).map(power => element("section", "", powerName(power), ...orderLines(phase, power)));
  fill("orders", sections.filter(section => section.children.length > 1), shown === last ? "Not played." : "None.");
  const messages = (phase.messages ?? []).filter(each => concerns(each.sender, each.recipient));
  fill("messages", messages.map(each => element("p", "note", powerName(each.sender), " to ", powerName(each.recipient), ": ", each.message)), "None in this phase.");
  const diary = (phase.diary ?? []).filter(each => concerns(each.power));
  fill("diary", diary.map(each => element("p", "note", powerName(each.power), ": ", each.message)), "Nothing in this phase.");
  const turns = (phase.turns ?? []).filter(each => each.power === followed);
  const chat = turns.flatMap(each => [element("pre", "read", each.read), element("pre", "wrote", each.wrote)]);
  fill("turns", chat, followed ? "Nothing in this phase." : "Click a power to see its chat.");
}

function play(on) {
  clearInterval(timer);
  if (on && shown === last) show(0);
  timer = on ? setInterval(() => (shown < last ? show(shown + 1) : play(false)), PLAY_MS) : null;
  byId("play").textContent = on ? "Pause" : "Play";
}

function showLinked() {
  show(record.phases.findIndex(phase => `#${phase.name}` === location.hash));
}

byId("slider").max = last;
byId("slider").oninput = event => show(Number(event.target.value));
byId("back").onclick = () => show(shown - 1);
byId("forward").onclick = () => show(shown + 1);
byId("play").onclick = () => play(!timer);
addEventListener("hashchange", showLinked);
addEventListener("keydown", event => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && event.target !== byId("slider")) show(shown + step);
});
showLinked();
