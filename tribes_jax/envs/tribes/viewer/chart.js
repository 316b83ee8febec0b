// The living units of each faction over the episode, above a strip that shows which colour was toxic.

class Chart {
  constructor(canvas, record, look) {
    Object.assign(this, { canvas, record, look, ticks: record.env.ticks, left: 36, right: 8 });
  }

  get step() { return (this.canvas.clientWidth - this.left - this.right) / this.ticks; }

  tickAt(x) { return Math.round((x - this.left) / this.step); }

  draw(tick) {
    const { pen, height } = blank(this.canvas);
    const { look, step, look: { colours } } = this;
    const [top, bottom, units] = [8, height - 34, this.record.env.units];
    const x = (t) => this.left + step * t;
    const y = (living) => bottom - ((bottom - top) * living) / units;
    const label = (text, a, b, textAlign) => {
      Object.assign(pen, { font: "11px sans-serif", textAlign, fillStyle: colours.muted }).fillText(text, a, b);
    };

    for (const living of new Set([0, Math.floor(units / 2), units])) {
      pen.fillStyle = colours.line;
      pen.fillRect(x(0), y(living), step * this.ticks, 1);
      label(living, x(0) - 7, y(living) + 4, "right");
    }
    label("toxic", x(0) - 7, bottom + 17, "right");
    label("tick 0", x(0), height - 1, "left");
    label(this.ticks, x(this.ticks), height - 1, "right");
    this.record.frames.slice(0, -1).forEach(({ world: { toxic } }, t) => {
      pen.fillStyle = colours[toxic];
      pen.fillRect(x(t), bottom + (toxic === "red" ? 8 : 13), step + 0.5, 5);
    });

    pen.fillStyle = colours.muted;
    pen.fillRect(x(tick) - 0.5, top, 1, bottom + 20 - top);
    look.factionColours.forEach((colour, team) => {
      pen.beginPath();
      look.scenes.forEach(({ living }, t) => pen.lineTo(x(t), y(living[team])));
      Object.assign(pen, { lineWidth: 1.8, lineJoin: "round", strokeStyle: colour }).stroke();
      for (const [t, radius] of [[look.scenes.length - 1, 3], [tick, 4.5]]) {
        fillShape(pen, look.shapes[team], x(t), y(look.scenes[t].living[team]), radius, colour);
      }
    });
  }
}
