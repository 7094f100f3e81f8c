// Text from a model or a data file reaches the page only as text nodes.
const steps = JSON.parse(document.getElementById("data").textContent);
const [step, show, order, groups] = ["step", "show", "order", "groups"].map((id) => document.getElementById(id));

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const talk = (messages) => messages.flatMap(([role, text]) => [element("div", "role", role), element("div", "text", text)]);
const rewards = (group) => group.samples.map((sample) => sample.reward).filter((reward) => reward !== null);
const mean = (group) => rewards(group).reduce((sum, reward) => sum + reward, 0) / (rewards(group).length || 1);
const hasSignal = (group) => new Set(rewards(group)).size > 1;

function card(sample, group) {
  const graded = sample.reward !== null;
  const rank = !graded || !hasSignal(group) ? "" : sample.reward > mean(group) ? "better" : "worse";
  const grade = graded ? `reward ${+sample.reward.toFixed(3)}` : `not graded: ${sample.error}`;
  return element("div", `sample ${rank}`, element("header", "", `${grade}, finish: ${sample.finish}`), ...talk(sample.messages));
}

function section(group) {
  const samples = group.samples.toSorted((a, b) => order.value * (a.reward - b.reward));
  const title = `Group ${group.index}, problem ${group.problem}: mean reward ${+mean(group).toFixed(3)}`;
  const cards = element("div", "samples", ...samples.map((sample) => card(sample, group)));
  return element("section", "", element("h3", "", title), ...talk(group.prompt), cards);
}

function draw() {
  const shown = (steps[step.value] ?? []).filter((g) => show.value === "all" || hasSignal(g) === (show.value === "signal"));
  shown.sort((a, b) => order.value * (mean(a) - mean(b)));
  groups.replaceChildren(...(shown.length ? shown.map(section) : [element("p", "", "This step has no such group.")]));
}

step.append(...Object.keys(steps).map((number) => new Option(number)));
step.selectedIndex = step.length - 1;
for (const control of [step, show, order]) control.addEventListener("change", draw);
draw();
