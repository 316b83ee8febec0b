// One unit at one tick: what it remembers, hears and reads, and what it goes on to choose.
// Whatever comes from the record is set as text, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

class Inspector {
  constructor(record, look, select) {
    Object.assign(this, { record, look, select, env: record.env });
    record.frames[0].decisions.forEach((_, unit) => {
      byId("unit").append(new Option(`Unit ${unit}, faction ${this.team(unit)}`, unit));
    });
  }

  team(unit) { return Math.floor(unit / this.env.units); }

  show(unit, tick) {
    const { world, decisions } = this.record.frames[tick];
    byId("unit").value = unit ?? "";
    byId("fate").textContent = this.fate(unit, tick);
    byId("details").hidden = unit === null || !world.energy[unit];
    if (byId("details").hidden) return;

    byId("details").style.setProperty("--faction", this.look.factionColours[this.team(unit)]);
    byId("energy").textContent = `${world.energy[unit]} of ${this.env.max_energy}`;
    byId("meal").textContent = this.meal(world, unit);
    byId("note").textContent = this.look.symbols[world.note[unit]] || "blank";
    byId("heard-kin").textContent = this.heard(world.heard_kin[unit]);
    byId("heard-strangers").textContent = this.heard(world.heard_strangers[unit]);
    byId("decision").hidden = !decisions[unit];
    if (decisions[unit]) this.showDecision(decisions[unit], this.record.teams[this.team(unit)].prompt);
    this.showNeighbours(world, unit);
  }

  fate(unit, tick) {
    if (unit === null) return "Click a unit to see what it reads, remembers and chooses.";
    const death = this.record.frames.findIndex(({ world }) => !world.energy[unit]);
    if (death >= 0 && death <= tick) return `Died at tick ${death}.`;
    const decision = this.record.frames[tick].decisions[unit];
    const reward = decision ? `Its choice earns ${decision.reward.toFixed(2)}. ` : "";
    return reward + (death < 0 ? "Lives to the end." : `Dies at tick ${death}.`);
  }

  meal(world, unit) {
    const [colour, age] = [world.meal_colour[unit], world.meal_age[unit]];
    if (!colour) return "none yet";
    return `${colour}, ${world.meal_fed[unit] ? "fed" : "poisoned"}, ${age ? `${counted(age, "tick")} ago` : "just now"}`;
  }

  heard(counts) {
    const voices = counts.flatMap((count, n) => (count ? [`${this.look.symbols[n + 1]}×${count}`] : []));
    return voices.join(" ") || "nothing";
  }

  showDecision({ facts, answers, probabilities }, prompt) {
    const state = facts.map((value, fact) => (prompt?.phrases ?? this.record.phrases)[fact][value]).join("");
    byId("state").textContent = state;
    byId("whole").hidden = !prompt;
    byId("scripted").hidden = Boolean(prompt);
    const rows = prompt?.after.map((tail) => element("pre", "", prompt.before, element("mark", "", state), tail));
    byId("prompt").replaceChildren(...(rows ?? []));

    const questions = this.record.questions.map(({ text, options }, question) => {
      const lines = options.map((name, option) => this.option(name, probabilities?.[question][option]));
      const chosen = lines[answers[question]];
      chosen.classList.add("chosen");
      chosen.ariaCurrent = "true";
      return element("div", "question", element("h2", "", text), ...(probabilities ? lines : [chosen]));
    });
    byId("questions").replaceChildren(...questions);
  }

  option(name, chance) {
    const line = element("div", "option", element("span", "", name));
    if (chance !== undefined) {
      line.append(element("span", "chance", `${(100 * chance).toFixed(1)}%`));
      line.style.setProperty("--share", `${100 * chance}%`);
    }
    return line;
  }

  /** In a crowd the marks are too small to aim at, so the others on the cell get buttons. */
  showNeighbours(world, unit) {
    const buttons = world.cell.flatMap((cell, other) => {
      if (other === unit || cell !== world.cell[unit] || !world.energy[other]) return [];
      const icon = document.querySelectorAll("tbody .icon")[this.team(other)].cloneNode(true);
      return Object.assign(element("button", "", icon, ` ${other}`), { onclick: () => this.select(other) });
    });
    const title = buttons.length ? [element("span", "muted", "On the same cell")] : [];
    byId("neighbours").replaceChildren(...title, ...buttons);
  }
}
