// Text from a model or a data file reaches the page only as text nodes.
const steps = JSON.parse(document.getElementById("data").textContent);
const step = document.getElementById("step");
const show = document.getElementById("show");
const order = document.getElementById("order");

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function talk(messages) {
  return messages.flatMap(({ role, text }) => [
    element("div", "role", role),
    element("div", "text", text),
  ]);
}

function rewards(group) {
  return group.samples.map((sample) => sample.reward).filter((reward) => reward !== null);
}

function mean(group) {
  const graded = rewards(group);
  return graded.reduce((sum, reward) => sum + reward, 0) / (graded.length || 1);
}

function hasSignal(group) {
  return new Set(rewards(group)).size > 1;
}

function card(sample, group) {
  const isGraded = sample.reward !== null;
  let rank = "";
  if (isGraded && hasSignal(group)) rank = sample.reward > mean(group) ? "better" : "worse";
  const grade = isGraded ? `reward ${+sample.reward.toFixed(3)}` : `not graded: ${sample.error}`;
  const header = element("header", "", `${grade}, finish: ${sample.finish}`);
  return element("div", `sample ${rank}`, header, ...talk(sample.messages));
}

function section(group) {
  const samples = group.samples.toSorted((a, b) => order.value * (a.reward - b.reward));
  const reward = +mean(group).toFixed(3);
  const title = `Group ${group.index}, problem ${group.problem}: mean reward ${reward}`;
  const cards = element("div", "samples", ...samples.map((sample) => card(sample, group)));
  return element("section", "", element("h3", "", title), ...talk(group.prompt), cards);
}

function isWanted(group) {
  return show.value === "all" || hasSignal(group) === (show.value === "signal");
}

function render() {
  const groups = (steps[step.value] ?? []).filter(isWanted);
  groups.sort((a, b) => order.value * (mean(a) - mean(b)));
  const sections = groups.map(section);
  if (!sections.length) sections.push(element("p", "", "This step has no such group."));
  document.getElementById("groups").replaceChildren(...sections);
}

step.append(...Object.keys(steps).map((number) => new Option(number)));
step.selectedIndex = step.length - 1;
for (const control of [step, show, order]) control.addEventListener("change", render);
render();
