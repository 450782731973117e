// Draws each arena's plan on a canvas: instructions across, offset upwards. Names are only ever set as text.
"use strict";

const MARGIN = { left: 78, right: 12, top: 22, bottom: 24 };
const LISTED = 12;
const tip = document.getElementById("tip");

function sizeText(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${["", "KiB", "MiB", "GiB", "TiB"][power]}` : `${bytes} B`;
}

function colourOf(text) {
  let hash = 7;
  for (let i = 0; i < text.length; i++) hash = (hash * 31 + text.charCodeAt(i)) % 9973;
  return `hsl(${150 + ((hash * 47) % 150)} 55% ${64 + (hash % 4) * 4}%)`;
}

// A visible stretch of one axis.
class Axis {
  constructor(limit, least) {
    Object.assign(this, { limit, least: Math.min(least, limit), low: 0, span: limit });
  }

  at(fraction) {
    return this.low + fraction * this.span;
  }

  fraction(value) {
    return (value - this.low) / this.span;
  }

  // A factor of 0 shows everything.
  zoom(factor, fraction) {
    const fixed = this.at(fraction);
    this.span = factor ? Math.min(this.limit, Math.max(this.least, this.span * factor)) : this.limit;
    this.moveTo(fixed - fraction * this.span);
  }

  moveTo(low) {
    this.low = Math.max(0, Math.min(this.limit - this.span, low));
  }

  ticks(step) {
    const first = Math.ceil(this.low / step);
    const count = Math.floor(this.at(1) / step) - first + 1;
    return Array.from({ length: Math.min(count, 20) }, (_, i) => (first + i) * step);
  }
}

class Plan {
  constructor(figure, method, arena) {
    Object.assign(this, { figure, method, arena, canvas: figure.querySelector("canvas"), query: "", hovered: null });
    this.buffers = arena.buffers.map(([start, end, offset, size, ...indices]) => {
      const [label, module, line] = indices.map((index) => method.texts[index]);
      const words = `${label} ${module} ${line}`.toLowerCase();
      return { start, end, offset, size, label, module, line, words, colour: colourOf(module || label) };
    });
    this.time = new Axis(this.buffers.reduce((most, b) => Math.max(most, b.end), method.instructions.length || 1), 4);
    this.space = new Axis(Math.max(arena.size, 1), 64);
    this.listen();
    this.select(arena.peak_instruction);
    this.draw();
    new ResizeObserver(() => this.redraw()).observe(this.canvas);
  }

  get width() {
    return this.canvas.clientWidth - MARGIN.left - MARGIN.right;
  }

  get height() {
    return this.canvas.clientHeight - MARGIN.top - MARGIN.bottom;
  }

  // Where an event is, as fractions of the plot.
  locate(event) {
    const box = this.canvas.getBoundingClientRect();
    return [
      (event.clientX - box.left - MARGIN.left) / this.width,
      1 - (event.clientY - box.top - MARGIN.top) / this.height,
    ];
  }

  listen() {
    const { canvas, figure } = this;
    let drag = null;
    canvas.addEventListener("wheel", (event) => {
      const [x, y] = this.locate(event);
      const factor = 1.25 ** Math.sign(event.deltaY || event.deltaX);
      // With nothing left to zoom out to, let the page scroll.
      if (factor > 1 && [this.time, this.space].every((axis) => axis.span === axis.limit)) return;
      event.preventDefault();
      if (!event.altKey) this.time.zoom(factor, x);
      if (!event.shiftKey) this.space.zoom(factor, y);
      this.hover(event);
    }, { passive: false });
    canvas.addEventListener("pointerdown", (event) => {
      const [x, y] = this.locate(event);
      drag = { time: this.time.at(x), offset: this.space.at(y), x: event.clientX, y: event.clientY };
    });
    canvas.addEventListener("pointermove", (event) => {
      const [x, y] = this.locate(event);
      if (drag && event.buttons) {
        this.time.moveTo(drag.time - x * this.time.span);
        this.space.moveTo(drag.offset - y * this.space.span);
      }
      this.hover(event);
    });
    canvas.addEventListener("pointerup", (event) => {
      if (drag && Math.hypot(event.clientX - drag.x, event.clientY - drag.y) < 4) this.select(Math.floor(drag.time));
      drag = null;
    });
    canvas.addEventListener("pointerleave", () => {
      tip.hidden = true;
      this.hovered = null;
      this.redraw();
    });
    for (const button of figure.querySelectorAll("button")) {
      button.addEventListener("click", () => {
        for (const axis of [this.time, this.space]) axis.zoom(Number(button.dataset.zoom), 0.5);
        this.redraw();
      });
    }
    figure.querySelector("input").addEventListener("input", (event) => {
      this.query = event.target.value.toLowerCase();
      this.redraw();
    });
  }

  instructionText(index) {
    const { texts, instructions, origins } = this.method;
    const parts = [instructions[index], ...(origins[index] ?? [])].map((text) => texts[text]);
    return [`instruction ${index}`, ...parts].filter(Boolean).join("  ·  ");
  }

  hover(event) {
    const [x, y] = this.locate(event);
    const [time, offset] = [this.time.at(x), this.space.at(y)];
    // What is thinner than a pixel is drawn a pixel wide, and must be as easy to point at.
    const find = (dt, dy) => this.buffers.find(
      (b) => b.start - dt <= time && time < b.end + dt && b.offset - dy <= offset && offset < b.offset + b.size + dy,
    );
    const inside = x >= 0 && x < 1 && y >= 0 && y <= 1;
    const b = inside && (find(0, 0) ?? find(this.time.span / this.width, (2 * this.space.span) / this.height));
    this.hovered = b;
    tip.hidden = !inside;
    const facts = b && `${sizeText(b.size)} at offset ${b.offset.toLocaleString("en")}, instructions ${b.start} to ${b.end - 1}`;
    const lines = b ? [b.label, b.module, b.line, facts] : [this.instructionText(Math.floor(time))];
    tip.textContent = lines.filter(Boolean).join("\n");
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
    this.redraw();
  }

  // Lists the largest tensors that are live at an instruction.
  select(index) {
    this.selected = index = Math.max(0, Math.min(this.time.limit - 1, index));
    const live = this.buffers.filter((b) => b.start <= index && index < b.end).sort((a, b) => b.size - a.size);
    const total = sizeText(live.reduce((sum, b) => sum + b.size, 0));
    const where = index === this.arena.peak_instruction ? "the peak, " : "";
    this.figure.querySelector("h4").textContent = `${total} live at ${where}${this.instructionText(index)}`;
    const rows = live.slice(0, LISTED).map((b) => [sizeText(b.size), b.label, b.module, b.line]);
    if (live.length > LISTED) rows.push(["", `and ${live.length - LISTED} smaller`]);
    const table = this.figure.querySelector("table");
    table.replaceChildren();
    for (const cells of rows) {
      const row = table.insertRow();
      for (const cell of cells) row.insertCell().textContent = cell;
    }
    this.redraw();
  }

  redraw() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.draw());
  }

  draw() {
    const { canvas, width, height } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.translate(MARGIN.left, MARGIN.top);
    pen.font = "11px system-ui, sans-serif";
    const style = getComputedStyle(canvas);
    const view = {
      pen,
      width,
      height,
      x: (time) => this.time.fraction(time) * width,
      y: (offset) => (1 - this.space.fraction(offset)) * height,
      colour: (name) => style.getPropertyValue(`--${name}`),
    };
    this.drawAxes(view);
    this.drawBuffers(view);
    this.drawMarks(view);
  }

  drawAxes({ pen, width, height, x, y, colour }) {
    pen.textAlign = "right";
    for (const offset of this.space.ticks(2 ** Math.ceil(Math.log2(Math.max(this.space.span / 8, 1))))) {
      pen.fillStyle = colour("line");
      pen.fillRect(0, Math.round(y(offset)), width, 1);
      pen.fillStyle = colour("faint");
      pen.fillText(sizeText(offset), -8, y(offset) + 4);
    }
    pen.textAlign = "center";
    const decade = 10 ** Math.floor(Math.log10(Math.max(this.time.span / 10, 1)));
    const step = [1, 2, 5, 10].map((n) => n * decade).find((n) => this.time.span / n <= 10);
    for (const time of this.time.ticks(step)) if (x(time + 0.5) <= width) pen.fillText(time, x(time + 0.5), height + 16);
    pen.textAlign = "right";
    pen.fillText("instruction", -14, height + 18);
  }

  drawBuffers({ pen, width, height, x, y, colour }) {
    pen.save();
    pen.beginPath();
    pen.rect(0, 0, width, height);
    pen.clip();
    const ink = colour("ink");
    pen.textAlign = "left";
    for (const b of this.buffers) {
      const [left, right] = [Math.max(x(b.start), -2), Math.min(x(b.end), width + 2)];
      const [top, bottom] = [Math.max(y(b.offset + b.size), -2), Math.min(y(b.offset), height + 2)];
      if (right < left || bottom < top) continue;
      const [w, h] = [right - left, bottom - top];
      pen.globalAlpha = b.words.includes(this.query) ? 1 : 0.12;
      pen.fillStyle = b === this.hovered ? ink : b.colour;
      pen.fillRect(left, top, w > 3 ? w - 1 : Math.max(w, 1), h > 3 ? h - 1 : Math.max(h, 1));
      if (w > 50 && h > 15 && b !== this.hovered && pen.measureText(b.label).width < w - 8) {
        pen.fillStyle = "#101828";
        pen.fillText(b.label, left + 4, top + 12);
      }
    }
    pen.restore();
  }

  drawMarks({ pen, width, height, x, y, colour }) {
    const { peak_instruction: peak, lower_bound: bound } = this.arena;
    const dashed = (...points) => {
      pen.beginPath();
      pen.moveTo(points[0], points[1]);
      pen.lineTo(points[2], points[3]);
      pen.stroke();
    };
    pen.setLineDash([5, 4]);
    for (const [time, name] of [[this.selected, "ink"], [peak, "peak"]]) {
      pen.strokeStyle = pen.fillStyle = colour(name);
      if (x(time + 0.5) >= 0 && x(time + 0.5) <= width) dashed(x(time + 0.5), -4, x(time + 0.5), height);
    }
    if (y(bound) >= -1 && y(bound) <= height) dashed(0, y(bound), width, y(bound));
    const across = x(peak + 0.5);
    pen.textAlign = across < 60 ? "left" : across > width - 60 ? "right" : "center";
    if (across >= 0 && across <= width) pen.fillText(`peak ${sizeText(bound)}`, across, -8);
  }
}

const figures = document.querySelectorAll("figure.plan").values();
for (const method of JSON.parse(document.getElementById("plans").textContent)) {
  for (const arena of method.arenas) new Plan(figures.next().value, method, arena);
}
