// The map. Where each mark goes within its cell is worked out in scene.py.

/** A cleared 2D context that draws in CSS pixels, and is sharp on dense screens. */
function blank(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}

function fillShape(pen, outline, x, y, radius, colour) {
  pen.beginPath();
  for (const [a, b] of outline) pen.lineTo(x + radius * a, y + radius * b);
  pen.fillStyle = colour;
  pen.fill();
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

class Board {
  constructor(canvas, record, look) {
    Object.assign(this, { canvas, record, look, env: record.env });
    this.span = this.env.size; // cells across the canvas
    this.narrowest = Math.min(this.span, 4);
    this.left = this.top = 0; // in cells
  }

  get cell() { return this.canvas.clientWidth / this.span; }
  get roomy() { return this.cell >= this.look.roomyCell; }
  get zoomed() { return this.span < this.env.size; }

  centre(x, y) {
    this.left = clamp(x - this.span / 2, 0, this.env.size - this.span);
    this.top = clamp(y - this.span / 2, 0, this.env.size - this.span);
  }

  pan(right, down) {
    this.centre(this.left + this.span / 2 - right / this.cell, this.top + this.span / 2 - down / this.cell);
  }

  zoom(factor) {
    const [x, y] = [this.left + this.span / 2, this.top + this.span / 2];
    this.span = clamp(this.span / factor, this.narrowest, this.env.size);
    this.centre(x, y);
  }

  /** A mark as [x, y, radius] on the map, in cells. Small cells show no berries, so marks take their room. */
  spot([cell, x, y, radius]) {
    const [spread, grown] = this.roomy ? [1, 1] : [this.look.spread, this.look.growth];
    const { size } = this.env;
    return [(cell % size) + 0.5 + x * spread, Math.floor(cell / size) + 0.5 + y * spread, radius * grown];
  }

  /** Where a unit is drawn: `arrived` of the way from its place in the tick before. */
  unitSpot(unit, tick, arrived) {
    const mark = this.look.scenes[tick].units[unit];
    if (!mark) return null;
    const [from, to] = [this.spot(this.look.scenes[tick - 1]?.units[unit] ?? mark), this.spot(mark)];
    return to.map((value, n) => from[n] + (value - from[n]) * arrived);
  }

  pixels([x, y, radius], cell = this.cell) {
    return [(x - this.left) * cell, (y - this.top) * cell, radius * cell];
  }

  /** The unit nearest to a point of the canvas, or null if none is within a fingertip. */
  unitAt(x, y, tick, arrived) {
    let [nearest, least] = [null, Math.max(24, this.cell / 2)];
    this.look.scenes[tick].units.forEach((mark, unit) => {
      if (!mark) return;
      const [a, b] = this.pixels(this.unitSpot(unit, tick, arrived));
      const gap = Math.hypot(a - x, b - y);
      if (gap < least) [nearest, least] = [unit, gap];
    });
    return nearest;
  }

  draw(tick, arrived, selected) {
    const { pen } = blank(this.canvas);
    const { look, cell } = this;
    const [world, scene] = [this.record.frames[tick].world, look.scenes[tick]];
    const place = (unit) => this.pixels(this.unitSpot(unit, tick, arrived), cell);
    this.drawGround(pen, world);
    const shown = selected !== null && scene.units[selected];
    if (shown) this.drawEarshot(pen, world.cell[selected]);
    for (const mark of scene.stags) fillShape(pen, look.stag, ...this.pixels(this.spot(mark)), look.colours.stag);
    for (const unit of scene.attackers) fillShape(pen, look.burst, ...place(unit), look.colours.red);
    scene.units.forEach((mark, unit) => mark && this.drawUnit(pen, world, unit, ...place(unit)));
    if (shown) {
      const [x, y, radius] = place(selected);
      pen.beginPath();
      pen.arc(x, y, radius * 1.35 + 3, 0, 2 * Math.PI);
      for (const [width, colour] of [[4, look.colours.page], [2, look.colours.text]]) {
        Object.assign(pen, { lineWidth: width, strokeStyle: colour }).stroke();
      }
    }
  }

  drawGround(pen, world) {
    const { cell, roomy, look: { colours }, env: { size, max_berries: most } } = this;
    const [stags, gap] = [new Set(world.stags), roomy ? 1 : 0.5];
    const safe = world.toxic === "red" ? "blue" : "red";
    for (let row = Math.floor(this.top); row < Math.min(this.top + this.span, size); row++) {
      for (let column = Math.floor(this.left); column < Math.min(this.left + this.span, size); column++) {
        const [index, [x, y]] = [row * size + column, this.pixels([column, row, 0], cell)];
        pen.beginPath();
        pen.roundRect(x + gap, y + gap, cell - 2 * gap, cell - 2 * gap, roomy ? cell * 0.07 : 0);
        pen.fillStyle = stags.has(index) ? colours.lair : colours.cell;
        pen.fill();
        if (roomy) {
          this.drawBush(pen, x + cell * 0.11, y, cell, world.red[index], "red", safe);
          this.drawBush(pen, x + cell * 0.89, y, cell, world.blue[index], "blue", safe);
        } else if (!stags.has(index)) {
          const globalAlpha = (this.look.fullTint * world[safe][index]) / most;
          Object.assign(pen, { globalAlpha, fillStyle: colours[safe] }).fill();
          pen.globalAlpha = 1;
        }
      }
    }
  }

  drawBush(pen, x, top, cell, count, colour, safe) {
    const most = this.env.max_berries;
    pen.fillStyle = pen.strokeStyle = this.look.colours[colour];
    if (most > this.look.mostPips) {
      const [width, height] = [cell * (colour === safe ? 0.1 : 0.03), (cell * 0.86 * count) / most];
      pen.fillRect(x - width / 2, top + cell * 0.93 - height, width, height);
      return;
    }
    pen.lineWidth = Math.max(0.8, cell * 0.014);
    for (let n = 0; n < count; n++) {
      pen.beginPath();
      pen.arc(x, top + cell * (0.86 - 0.16 * n), cell * (colour === safe ? 0.054 : 0.046), 0, 2 * Math.PI);
      if (colour === safe) pen.fill();
      else pen.stroke();
    }
  }

  drawEarshot(pen, index) {
    const { size, hearing_range: reach } = this.env;
    const corner = [(index % size) - reach, Math.floor(index / size) - reach];
    const [x, y, side] = this.pixels([...corner, 2 * reach + 1]);
    pen.setLineDash([5, 4]);
    Object.assign(pen, { lineWidth: 1.2, strokeStyle: this.look.colours.muted }).strokeRect(x, y, side, side);
    pen.setLineDash([]);
  }

  drawUnit(pen, world, unit, x, y, radius) {
    const team = Math.floor(unit / this.env.units);
    const colour = this.look.factionColours[team];
    if (!world.energy[unit]) {
      const arm = radius * 0.8;
      pen.beginPath();
      for (const slope of [arm, -arm]) {
        pen.moveTo(x - arm, y - slope);
        pen.lineTo(x + arm, y + slope);
      }
      Object.assign(pen, { lineWidth: Math.max(1, arm * 0.45), strokeStyle: colour }).stroke();
      return;
    }
    fillShape(pen, this.look.shapes[team], x, y, radius, colour);
    const said = this.look.symbols[world.said[unit]];
    if (said && radius * devicePixelRatio >= 4.5) {
      const [scale, drop] = this.look.letters[team];
      const size = (scale * radius) / said.length ** 0.7;
      Object.assign(pen, { font: `700 ${size}px sans-serif`, textAlign: "center", fillStyle: this.look.colours.page });
      pen.fillText(said, x, y + drop * radius + size * 0.36);
    }
  }
}
