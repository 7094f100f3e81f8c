// Builds the elements for a group and its replies, with a count of whatever is not shown.

const FIRST_REPLIES = 8;
const countReplies = (count) => counted(count, "reply", "replies");

function rounded(value) {
  if (value == null) return "none";
  return String(Number(Math.abs(value) < 0.1 ? value.toPrecision(3) : value.toFixed(3)));
}

function rewardsOf(replies) {
  return replies.map((reply) => reply.reward).filter((reward) => reward !== null);
}

// Names a held-out problem in the URL. Two sets may use the same id.
function groupKey(group) {
  return group.set ? `${group.set}/${group.problem}` : group.problem;
}

function rewardsDiffer(group) {
  return new Set(rewardsOf(group.replies)).size > 1;
}

// A group has `signal` if its turns have rewards of their own, which then decide it.
const hasTurnRewards = (group) => group.signal !== undefined;
const hasSignal = (group) => group.signal ?? rewardsDiffer(group);

// Returns the rise in a held-out problem's mean reward since the first evaluation.
function gainOf(group) {
  if (group.before === null || group.mean === null) return 0;
  return Math.abs(group.mean - group.before) < 1e-9 ? 0 : group.mean - group.before;
}

// Appends the first `count` items to `list`, and returns a button that shows more.
function showFirst(list, items, render, count, describe) {
  let shown = 0;
  const more = button("more", () => {
    const first = shown;
    show(Math.max(count, 64));
    focusOn(list.children[first]);
  });
  function show(added) {
    list.append(...items.slice(shown, shown + added).map(render));
    shown += added;
    more.hidden = shown >= items.length;
    more.textContent = `Show more: ${describe(items.length - shown)} left`;
  }
  show(count);
  return more;
}

function messageElements(messages) {
  return messages.flatMap(([speaker, text]) => {
    if (!speaker) return [element("div", "soft", text)];
    return [element("div", "role", speaker), element("div", "text", text)];
  });
}

function replyCard(reply, group) {
  const isGraded = reply.reward !== null;
  const grade = isGraded ? `reward ${rounded(reply.reward)}` : "no grade";
  const facts = [];
  const advantage = hasTurnRewards(group) ? "mean advantage" : "advantage";
  if (reply.advantage != null) facts.push(`${advantage} ${rounded(reply.advantage)}`);
  for (const [name, value] of Object.entries(reply.parts ?? {})) {
    facts.push(`${name} ${rounded(value)}`);
  }
  if (reply.length !== null) facts.push(counted(reply.length, "token"));
  facts.push(`finish: ${reply.finish}`);
  const title = element("b", "", `Reply ${reply.sample}: ${grade}`);
  const header = element("header", "", title, element("div", "soft", facts.join(" · ")));

  let rank = "";
  if (isGraded && rewardsDiffer(group)) rank = reply.reward > group.mean ? "better" : "worse";
  const card = element("div", `reply ${rank}`, header);
  if (reply.error) card.append(element("div", "error text", reply.error));
  card.append(...messageElements(reply.messages ?? [["", "[Its text is left out of this page.]"]]));
  card.append(...messageElements(reply.extra ?? []));
  reply.others?.forEach((messages, place, all) => {
    const verb = hasTurnRewards(group) ? "sampled" : "trained";
    const title = `Also ${verb} in this episode (${place + 1} of ${all.length})`;
    card.append(element("div", "other", element("h4", "", title), ...messageElements(messages)));
  });
  return card;
}

function groupFacts(group, sheet) {
  const rewards = rewardsOf(group.replies).sort((a, b) => a - b);
  const ungraded = group.replies.length - rewards.length;
  const facts = [countReplies(group.replies.length)];
  if (rewardsDiffer(group)) facts.push(`from ${rounded(rewards[0])} to ${rounded(rewards.at(-1))}`);
  if (ungraded) facts.push(`${ungraded} with no grade`);
  for (const name of ["set", "lesson", "row"]) {
    if (group[name]) facts.push(`${name}: ${group[name]}`);
  }
  const line = element("div", "soft", facts.join(" · "));
  if (group.before !== null) {
    const link = element("a", "", `${rounded(group.before)} at step ${sheet.against}`);
    link.href = address.ofStep("eval", sheet.against, { ...NO_FILTERS, group: groupKey(group) });
    line.append(" · mean reward was ", link);
    if (group.ungraded_before) line.append(`, with ${group.ungraded_before} not graded`);
  }
  return line;
}

// Returns the section for a group. `replies` are those that pass the filters, in display order.
function groupSection({ group, replies }, sheet) {
  const mean = group.mean === null ? "" : `: mean reward ${rounded(group.mean)}`;
  const title = element("h3", "", `Group ${group.index}, problem ${group.problem}${mean}`);
  const section = element("section", "", title, groupFacts(group, sheet));
  const prompt = [...(group.prompt ?? [])];
  if (group.answer !== undefined) prompt.push(["gold answer", group.answer]);
  if (prompt.length) section.append(element("div", "prompt", ...messageElements(prompt)));

  const cards = element("div", "replies");
  const render = (reply) => replyCard(reply, group);
  section.append(cards, showFirst(cards, replies, render, FIRST_REPLIES, countReplies));
  return section;
}
