// The board and one phase on it. Orders arrive in standard notation.
const SEA = "#cfe3f0", LAND = "#efe9d8", ALARM = "#d81b14";

function shape(parent, tag, attributes, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  return parent.appendChild(node);
}

function spot(location) {
  const [x, y] = look.map.coasts[location] ?? look.map.provinces[location].at;
  return [x, y + 5];
}

function between([x, y], [toX, toY], share) {
  return [x + (toX - x) * share, y + (toY - y) * share];
}

function drawBoard(map, state) {
  const owners = {};
  for (const [power, centres] of Object.entries(state.centers)) for (const name of centres) owners[name] = power;
  for (const [code, province] of Object.entries(look.map.provinces)) {
    const ground = province.sea ? SEA : LAND, owner = owners[code];
    const region = shape(map, "g", {});
    shape(region, "title", {}, province.name + (owner ? `, owned by ${titled(owner)}` : ""));
    shape(region, "path", { d: province.outline, fill: ground, stroke: ground });
    if (owner) shape(region, "path", { d: province.outline, fill: look.colours[owner], "fill-opacity": 0.3 });
  }
  shape(map, "path", { d: look.map.borders, fill: "none", stroke: "#8b929a", "stroke-linejoin": "round" });
  for (const [code, { at: [x, y], sea, centre }] of Object.entries(look.map.provinces)) {
    shape(map, "text", { x, y: y - 9, class: sea ? "label sea" : "label" }, (centre ? "\u2605" : "") + code);
  }
}

function drawUnit(map, name, [x, y], colour, opacity) {
  const unit = shape(map, "g", { class: "unit", transform: `translate(${x} ${y})`, opacity });
  const paint = { fill: colour, stroke: "white", "stroke-width": 1.5 };
  shape(unit, "title", {}, name);
  if (name[0] === "A") shape(unit, "circle", { r: 11, ...paint });
  else shape(unit, "path", { d: "M-16,-9H16L9,10H-9Z", ...paint });
  shape(unit, "text", { y: 5, fill: "white", "font-size": 13, "font-weight": 700 }, name[0]);
}

function drawCross(parent, [x, y], size) {
  const d = `M${x - size},${y - size}l${2 * size},${2 * size}m0,${-2 * size}l${-2 * size},${2 * size}`;
  shape(parent, "path", { d, stroke: ALARM, "stroke-width": 2.5 });
}

function drawLine(parent, from, to, colour, { dashes = "none", short = 0, failed }) {
  const length = Math.hypot(to[0] - from[0], to[1] - from[1]) || 1;
  const end = between(from, to, 1 - short / length), opacity = failed ? 0.55 : 1;
  shape(parent, "path", { d: `M${from}L${end}`, stroke: colour, "stroke-width": 2.5, "stroke-dasharray": dashes, opacity });
  if (dashes === "none") {
    const turn = Math.atan2(to[1] - from[1], to[0] - from[0]) * 180 / Math.PI;
    shape(parent, "path", { d: "M4,0L-9,-6V6Z", fill: colour, opacity, transform: `translate(${end}) rotate(${turn})` });
  } else {
    shape(parent, "circle", { cx: end[0], cy: end[1], r: 4, fill: "white", stroke: colour, "stroke-width": 2, opacity });
  }
  if (failed) drawCross(parent, between(from, end, 0.6), 4);
}

function drawOrder(map, text, from, colour, failed) {
  const [type, location, verb, ...rest] = text.split(" "), order = shape(map, "g", { class: "drawn" });
  if (verb === "-" || verb === "R") drawLine(order, from, spot(rest[0]), colour, { short: 17, failed });
  if (verb === "S" || verb === "C") {
    const inPlace = rest.length === 2, to = inPlace ? spot(rest[1]) : between(spot(rest[1]), spot(rest[3]), 0.55);
    drawLine(order, from, to, colour, { dashes: verb === "S" ? "7 4" : "2 4", short: inPlace ? 15 : 0, failed });
  }
  if (verb === "B") {
    drawUnit(order, `${type} ${location}`, from, colour, 0.6);
    shape(order, "text", { x: from[0] + 21, y: from[1] + 7, fill: colour, "font-size": 20, "font-weight": 700 }, "+");
  }
}

function drawPhase(map, phase, followed) {
  map.replaceChildren();
  drawBoard(map, phase.state);
  const retreating = phase.name.endsWith("R");
  const aside = ([x, y]) => [x + 19, y + 15];
  for (const [power, orders] of Object.entries(phase.orders ?? {})) {
    if (followed && followed !== power) continue;
    for (const text of orders ?? []) {
      const at = spot(text.split(" ")[1]);
      drawOrder(map, text, retreating ? aside(at) : at, look.colours[power], failures(phase, text).length > 0);
    }
  }
  for (const [power, units] of Object.entries(phase.state.units)) {
    for (const listed of units) {
      const name = listed.replace("*", ""), dislodged = name !== listed, acts = dislodged === retreating;
      const at = dislodged ? aside(spot(name.slice(2))) : spot(name.slice(2));
      const results = acts ? phase.results?.[name] ?? [] : [];
      drawUnit(map, name, at, look.colours[power], 1);
      if (dislodged || results.includes("dislodged")) {
        shape(map, "circle", { cx: at[0], cy: at[1], r: 16, fill: "none", stroke: ALARM, "stroke-width": 2 });
      }
      if (results.includes("disband") || (acts && phase.orders?.[power]?.includes(`${name} D`))) drawCross(map, at, 11);
    }
  }
}
