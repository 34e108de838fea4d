"use strict";
// The charts are complete without this script. It adds the densities at a row, and the choice of a series.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

function shape(parent, tag, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// A law's outline as [x, density] pairs. One that is all at a point has an infinite density there.
function points({ start, step, peak, moves, heights }) {
  if (!moves) return [[start, Infinity]];
  let place = 0;
  return moves.map((move, i) => [start + step * (place += move), peak * (heights[i] / 200) ** 2]);
}

function ticks(low, high, whole) {
  const rough = Math.max((high - low) / 5, whole ? 1 : 0);
  const power = Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((m) => m * 10 ** power >= rough) * 10 ** power;
  const found = [];
  for (let k = 0; k < 7; k++) found.push((Math.ceil(low / step) + k) * step);
  const labelled = found.filter((x) => x <= high).map((x) => [x, String(Number(x.toPrecision(14)))]);
  const long = labelled.some(([, label]) => label.length > 7);
  return long ? [labelled[Math.floor(labelled.length / 2)]] : labelled;
}

function drawDensities(frame, laws, readings) {
  const curves = laws.map(([, law]) => points(law));
  // Long, faint tails would leave no room for the rest.
  const seen = laws.flatMap(([, law], k) => curves[k].filter((_, i) => !(law.heights?.[i] < 9)).map(([x]) => x));
  const whole = laws.some(([, law]) => law.whole);
  let [low, high] = [Math.min(...seen), Math.max(...seen)];
  const margin = 0.06 * (high - low) + (whole ? 0.6 : 0) || Math.abs(low) / 2 || 1;
  [low, high] = [low - margin, high + margin];
  const top = 1.05 * Math.max(...laws.map(([, law]) => law.peak ?? 0));
  const share = (x) => (100 * (x - low)) / (high - low);
  const height = (density) => (density === Infinity ? 3 : 100 - (100 * density) / top);

  frame.replaceChildren();
  for (const [x, label] of ticks(low, high, whole)) {
    shape(frame, "line", { x1: `${share(x)}%`, x2: `${share(x)}%`, y2: "100%" });
    shape(frame, "text", { x: `${share(x)}%`, y: "100%", dy: "1.3em" }, label.replace(/^-/, "−"));
  }
  const box = shape(frame, "svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" });
  laws.forEach(([kind, law], k) => {
    const curve = curves[k];
    const bar = ([x, p]) => `M${share(x + 0.35 * (k - laws.length / 2))} 100V${height(p)}h${share(low + 0.35)}V100`;
    const line = curve.map(([x, p]) => `L${share(x)} ${height(p)}`).join("");
    const bars = law.whole && law.moves.every((move) => move <= 1);
    shape(box, "path", { class: kind, d: bars ? curve.map(bar).join("") : `M${share(curve[0][0])} 100${line}V100` });
  });
  for (const [column, y] of readings.filter(([, y]) => y >= low && y <= high)) {
    shape(frame, "circle", { class: `data-${column % 4}`, cx: `${share(y)}%`, cy: "100%", r: 4, fill: "currentColor" });
  }
}

function inspect(records) {
  const slider = byId("row");
  const chooser = byId("series");
  const groups = all(".series");
  const current = () => chooser?.selectedIndex ?? 0;

  function show(index) {
    const { rows, times, places, data, columns, laws } = records[current()];
    slider.max = rows.length - 1;
    slider.value = index;
    const i = slider.valueAsNumber;
    const reading = (column) => data[i][columns.indexOf(Number(column))];
    const where = `Row ${rows[i]}, ${slider.dataset.time} = ${times[i]}`;
    slider.setAttribute("aria-valuetext", where);
    byId("where").textContent = where;
    groups.forEach((group, k) => (group.hidden = k !== current()));
    const group = groups[current()];
    for (const value of all("[data-column]", group)) value.textContent = ` = ${reading(value.dataset.column)}`;
    for (const cursor of all(".cursor", group)) {
      for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${100 * places[i]}%`);
    }
    for (const density of all(".density", group)) {
      const own = Object.entries(laws).map(([kind, found]) => [kind, found[i][density.dataset.state]]);
      const drawn = all("[data-column]", density.parentNode).map((value) => value.dataset.column);
      drawDensities(density.querySelector(".frame"), own, drawn.map((column) => [column, Number(reading(column))]));
      for (const [kind, { numbers }] of own) {
        all(`tr.${kind} td`, density).forEach((cell, k) => (cell.textContent = numbers[k]));
      }
    }
  }

  function point(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const place = (event.clientX - box.left) / box.width;
    const distances = records[current()].places.map((x) => Math.abs(x - place));
    show(distances.indexOf(Math.min(...distances)));
  }

  function press(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -1e9, End: 1e9 }[event.key];
    if (!move) return;
    event.preventDefault();
    show(slider.valueAsNumber + move);
  }

  for (const frame of all(".track .frame")) {
    shape(frame, "line", { class: "cursor", y2: "100%" });
    frame.tabIndex = 0;
    frame.addEventListener("pointerdown", point);
    frame.addEventListener("pointermove", point);
    frame.addEventListener("keydown", press);
  }
  slider.addEventListener("input", () => show(slider.valueAsNumber));
  byId("earlier").addEventListener("click", () => show(slider.valueAsNumber - 1));
  byId("later").addEventListener("click", () => show(slider.valueAsNumber + 1));
  const middle = () => show(Math.floor(records[current()].rows.length / 2));
  chooser?.addEventListener("change", middle);
  for (const element of all(".scripted")) element.hidden = false;
  middle();
}

const packed = Uint8Array.from(atob(byId("records").textContent), (letter) => letter.charCodeAt(0));
new Response(new Response(packed).body.pipeThrough(new DecompressionStream("deflate"))).json().then(inspect);
