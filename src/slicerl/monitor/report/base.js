// Helpers that the other scripts share. Text from a model or a data file only ever becomes text
// nodes, never markup.
"use strict";

const PALETTE = [
  "#2f74d0", "#e08a1e", "#2a9d68", "#a35bc7", "#17a2b8", "#c2569a",
  "#8c6d3f", "#7d8794", "#9aa520", "#6a6fe0", "#e0603a", "#5fb0f0",
];

const NO_FILTERS = { show: "", find: "", group: "" };

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function button(className, action, ...children) {
  const node = element("button", className, ...children);
  node.addEventListener("click", action);
  return node;
}

function colorOf(number) {
  return PALETTE[number % PALETTE.length];
}

function counted(count, one, many = `${one}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

function hasModifier(event) {
  return event.altKey || event.ctrlKey || event.metaKey;
}

function sortedUnion(lists) {
  return lists.length === 1 ? lists[0] : Float64Array.from(new Set(lists.flat())).sort();
}

// Returns the index of the first of these sorted numbers that is at least `value`.
function firstFrom(numbers, value) {
  let low = 0;
  let high = numbers.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (numbers[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

function nearestIndex(numbers, value) {
  const above = Math.min(firstFrom(numbers, value), numbers.length - 1);
  const below = Math.max(above - 1, 0);
  return value - numbers[below] <= numbers[above] - value ? below : above;
}

function nearest(numbers, value) {
  return numbers[nearestIndex(numbers, value)];
}

// Reads the JSON that `pack_json` of transcripts.py wrote into a script element.
async function unpack(script) {
  const value = JSON.parse(script.textContent);
  if (typeof value !== "string") return value;
  const text = atob(value);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

// Returns the script elements that hold a run's transcripts of one split, by step.
function sheetsOf(run, split) {
  const sheets = new Map();
  for (const script of document.querySelectorAll("script[data-split]")) {
    if (script.dataset.run === String(run) && script.dataset.split === split) {
      sheets.set(Number(script.dataset.step), script);
    }
  }
  return sheets;
}

// The URL's fragment alone says which transcripts are shown, so Back and links always work.
const address = {
  read: () => Object.fromEntries(new URLSearchParams(location.hash.slice(1))),
  with(changes) {
    const entries = Object.entries({ ...address.read(), ...changes });
    return `#${new URLSearchParams(entries.filter(([, value]) => value !== ""))}`;
  },
  // Another step has other problems, so a link to one problem does not carry over.
  ofStep(split, step, changes) {
    const steps = split === "eval" ? { step: "", eval: step } : { step, eval: "" };
    return address.with({ ...steps, group: "", ...changes });
  },
  // A step that is opened from a chart is shown whole.
  ofPlace: ({ run, split, step }) => address.ofStep(split, step, { ...NO_FILTERS, run: run || "" }),
};

// Focuses an element that the Tab key does not stop at.
function focusOn(node, options) {
  node.tabIndex = -1;
  node.focus(options);
}

function openTranscripts(hash) {
  location.hash = hash;
  const heading = document.querySelector("#transcripts h2");
  heading.scrollIntoView();
  focusOn(heading, { preventScroll: true });
}

const report = unpack(document.getElementById("data"));

for (const key of document.querySelectorAll("[data-color]")) {
  key.style.setProperty("--color", colorOf(Number(key.dataset.color)));
}
