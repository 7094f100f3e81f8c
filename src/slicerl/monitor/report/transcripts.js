// Shows the transcripts that the URL names. The controls only ever change the URL.

const FIRST_GROUPS = 32;
const form = document.getElementById("view");
const stepMenu = document.getElementById("step");
const groupList = document.getElementById("groups");
const countGroups = (count) => counted(count, "group");
const NAMES = { train: "step", eval: "the evaluation at step" };

const GROUP_FILTERS = {
  signal: hasSignal,
  flat: (group) => !hasSignal(group),
  worse: (group) => gainOf(group) < 0,
};
const REPLY_FILTERS = {
  cut: (reply) => reply.finish !== "stop",
  ungraded: (reply) => reply.reward === null,
};

// Returns the view that the URL asks for, with defaults for whatever is missing or invalid.
function wantedView() {
  const asked = address.read();
  const view = { find: asked.find ?? "", group: asked.group };
  for (const name of ["run", "show", "order"]) {
    const choices = [...form.elements[name].options].map((option) => option.value);
    view[name] = choices.includes(asked[name]) ? asked[name] : choices[0];
  }
  if (/^\d+$/.test(asked.eval)) return { ...view, split: "eval", step: Number(asked.eval) };
  if (/^\d+$/.test(asked.step)) return { ...view, split: "train", step: Number(asked.step) };
  const split = view.show === "worse" || !sheetsOf(view.run, "train").size ? "eval" : "train";
  return { ...view, split, step: [...sheetsOf(view.run, split).keys()].at(-1) };
}

function setControls(view, run) {
  for (const name of ["run", "show", "order", "find"]) form.elements[name].value = view[name];
  stepMenu.replaceChildren();
  for (const [split, label] of [["train", "Training"], ["eval", "Evaluation"]]) {
    const steps = new Set(sheetsOf(view.run, split).keys());
    const menu = element("optgroup", "");
    menu.label = `${label}: ${steps.size} of ${run.stored[split].length} are in this page`;
    if (split === view.split && run.stored[split].includes(view.step)) steps.add(view.step);
    for (const step of [...steps].sort((a, b) => a - b)) {
      const isTraining = split === "train";
      const text = isTraining ? step : `evaluation ${step}`;
      menu.append(new Option(text, isTraining ? step : `eval-${step}`));
    }
    if (steps.size) stepMenu.append(menu);
  }
  stepMenu.value = view.split === "train" ? view.step : `eval-${view.step}`;
}

function mentions(texts, words) {
  return texts.some((text) => text?.toLowerCase().includes(words.toLowerCase()));
}

function wantedReplies(group, view) {
  if (!(GROUP_FILTERS[view.show]?.(group) ?? true)) return [];
  if (view.group && view.group !== groupKey(group)) return [];
  const replies = group.replies.filter(REPLY_FILTERS[view.show] ?? (() => true));
  const about = [group.problem, group.row, group.set, group.lesson];
  const spoken = (messages) => (messages ?? []).map(([, text]) => text);
  if (mentions([...about, ...spoken(group.prompt)], view.find)) return replies;
  const textsOf = (reply) => [reply.messages, ...(reply.others ?? [])].flatMap(spoken);
  return replies.filter((reply) => mentions([reply.error, ...textsOf(reply)], view.find));
}

// Returns the groups that pass the filters, in display order. Groups are sorted by their first
// reply, so the very worst or best reply comes first of all.
function arranged(sheet, view) {
  const found = sheet.groups
    .map((group) => ({ group, replies: wantedReplies(group, view) }))
    .filter(({ replies }) => replies.length);
  if (view.order === "sampled") {
    return view.show === "worse" ? found.sort((a, b) => gainOf(a.group) - gainOf(b.group)) : found;
  }
  const sign = view.order === "lowest" ? 1 : -1;
  const byReward = (a, b) => (a === null) - (b === null) || sign * (a - b);
  for (const { replies } of found) replies.sort((a, b) => byReward(a.reward, b.reward));
  return found.sort((a, b) => {
    const [first, second] = [a, b].map(({ replies }) => replies[0].reward);
    return byReward(first, second) || byReward(a.group.mean, b.group.mean);
  });
}

function command(view, run) {
  const isPlain = /^[\w@%+=:,./-]+$/.test(run.folder);
  const folder = isPlain ? run.folder : `'${run.folder.replaceAll("'", "'\\''")}'`;
  const flags = `${view.split === "eval" ? "--eval " : ""}--step ${view.step}`;
  return element("code", "", `slicerl rollouts ${folder} ${flags}`);
}

function summary(sheet, found, view, run) {
  const replies = sheet.groups.flatMap((group) => group.replies);
  const sizes = `${countGroups(sheet.groups.length)} and ${countReplies(replies.length)}`;
  const mean = sheet.reward === null ? "" : `, mean reward ${rounded(sheet.reward)}`;
  const name = view.split === "train" ? "Step" : "Evaluation at step";
  const ungraded = sheet.ungraded ? ` (${sheet.ungraded})` : "";
  const sentences = [`${name} ${view.step}: ${sizes}${mean}${ungraded}.`];
  const missing = sheet.episodes - replies.length;
  if (missing > 0) sentences.push(`${counted(missing, "more episode")} left no transcript.`);
  if (sheet.failed_groups) sentences.push(`${countGroups(sheet.failed_groups)} failed.`);
  if (sheet.groups.some((group) => group.before !== null)) {
    const gains = sheet.groups.map(gainOf);
    const worse = counted(gains.filter((gain) => gain < 0).length, "problem");
    const better = gains.filter((gain) => gain > 0).length;
    sentences.push(`Since step ${sheet.against}, ${worse} got worse and ${better} got better.`);
  }
  if (sheet.incomparable) sentences.push(`They cannot be compared: ${sheet.incomparable}.`);
  const withoutText = replies.filter((reply) => !reply.messages).length;
  if (withoutText) sentences.push(`The text of ${countReplies(withoutText)} is left out.`);
  const note = element("p", "summary", sentences.join(" "));
  const matches = found.reduce((sum, one) => sum + one.replies.length, 0);
  if (matches < replies.length) {
    const link = element("a", "", "Show all");
    link.href = address.ofStep(view.split, view.step, NO_FILTERS);
    const filter = view.group ? `Problem ${view.group} has` : "The filters leave";
    note.append(` ${filter} ${countReplies(matches)}. `, link);
  }
  note.append(element("div", "soft", "In full: ", command(view, run)));
  return note;
}

function missingStepNote(view, run) {
  const steps = [...sheetsOf(view.run, view.split).keys()];
  if (view.step === undefined) return element("p", "", "There are no such transcripts.");
  const note = element("p", "summary", `This page does not hold ${NAMES[view.split]} ${view.step}`);
  if (run.stored[view.split].includes(view.step)) note.append(". Try ", command(view, run), ".");
  else note.append(", and nor does the run.");
  if (steps.length) {
    const step = nearest(steps, view.step);
    const link = element("a", "", `${NAMES[view.split]} ${step}`);
    link.href = address.ofStep(view.split, step);
    note.append(" The nearest that it holds is ", link, ".");
  }
  return note;
}

function replaceGroups(note, ...others) {
  const hadFocus = groupList.contains(document.activeElement);
  groupList.replaceChildren(note, ...others);
  if (hadFocus) focusOn(note, { preventScroll: true });
}

async function showTranscripts() {
  const hash = location.hash;
  const view = wantedView();
  const run = (await report).runs[view.run];
  const script = sheetsOf(view.run, view.split).get(view.step);
  const sheet = script && (await unpack(script));
  if (hash !== location.hash) return; // The URL has changed again, and a newer call shows it.
  setControls(view, run);
  if (!sheet) return replaceGroups(missingStepNote(view, run));
  const found = arranged(sheet, view);
  const sections = element("div", "");
  const render = (one) => groupSection(one, sheet);
  const more = showFirst(sections, found, render, FIRST_GROUPS, countGroups);
  replaceGroups(summary(sheet, found, view, run), sections, more);
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("change", ({ target: { name, value } }) => {
  if (name === "show" && value === "worse") {
    location.hash = address.with({ show: value, step: "", group: "" });
  } else if (name) {
    location.hash = address.with({ [name]: value, ...(name !== "order" && { group: "" }) });
  } else {
    const split = value.startsWith("eval") ? "eval" : "train";
    // Only held-out problems can have got worse.
    const changes = split === "train" && wantedView().show === "worse" ? { show: "" } : {};
    location.hash = address.ofStep(split, value.match(/\d+/)[0], changes);
  }
});
groupList.addEventListener("click", (event) => {
  if (!event.target.matches("a") || hasModifier(event)) return;
  event.preventDefault();
  openTranscripts(event.target.hash);
});
addEventListener("hashchange", showTranscripts);
showTranscripts().then(() => location.hash && openTranscripts(location.hash));
