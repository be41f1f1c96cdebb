// Draws the timeline of all calls, and the waterfall of one run.

const COLUMNS = 90;
const LANES_AT_FIRST = 12;
const MOST_STEPS = 300;
const ATTESTATION_TONES = { witnessed: "good", cosigned: "doubt" };

const endOf = (each) => each.began + (each.lasted || 0);
const barTone = (status) => (status === "ok" ? "" : toneOf(status));
const lane = (label, content, kind = "lane") => element(`div.${kind}`, null, element("span.quiet", { title: visible(label) }, label), content);

function scaleOf(items) {
  const first = items.reduce((least, each) => Math.min(least, each.began), Infinity);
  const last = items.reduce((most, each) => Math.max(most, endOf(each)), first + 1);
  return { first, last, share: (time) => (time - first) / (last - first) };
}

function bar(scale, from, to, tone, title) {
  const left = Math.min(scale.share(from), 0.996);
  const style = { left: percent(left), width: percent(Math.min(1, scale.share(to)) - Math.max(0, left)) };
  return element(`i.${tone}`, { style, title: visible(title) });
}

function columnsOf(calls, scale) {
  const columns = Array.from({ length: COLUMNS }, () => ({ "": 0, doubt: 0, bad: 0 }));
  for (const call of calls) {
    const column = columns[Math.min(COLUMNS - 1, Math.floor(scale.share(call.began) * COLUMNS))];
    column[barTone(statusOf(call))] += 1;
  }
  const total = (column) => column[""] + column.doubt + column.bad;
  const tallest = Math.max(...columns.map(total));
  return element("div.columns", { role: "img", ariaLabel: `Calls over time, at most ${tallest} in one column` },
    columns.map((column) => element("span", { title: counted(total(column), "call") },
      Object.entries(column).filter(([, count]) => count)
        .map(([tone, count]) => element(`i.${tone}`, { style: { height: percent(count / tallest) } })))));
}

// A witness vouches for a ledger from its start, so its witnessed calls form one stretch.
function stretchesOf(calls, scale) {
  const stretches = [];
  for (const call of calls) {
    const tone = isChanged(call) ? "bad" : ATTESTATION_TONES[call.rows.at(-1).attestation] ?? "unwitnessed";
    if (stretches.at(-1)?.tone !== tone) stretches.push({ tone, from: call.began, to: call.began, calls: 0 });
    const stretch = stretches.at(-1);
    stretch.to = Math.max(stretch.to, endOf(call)); // Calls overlap, so the last to begin need not end last.
    stretch.calls += 1;
  }
  return stretches.map((each, at) => bar(scale, each.from, stretches[at + 1]?.from ?? each.to, each.tone, counted(each.calls, "call")));
}

function drawTimeline({ calls, runs }) {
  if (!calls.length) return [element("p.quiet", null, "There are no calls.")];
  const scale = scaleOf(calls);
  const track = (bars) => element("div.track", null, bars);
  const runBars = new Map(runs.map((run) => [`${Math.round(scale.share(run.began) * 400)} ${run.status}`, run]));
  const time = (milliseconds) => element("span", null, `${moment(new Date(milliseconds).toISOString())} UTC`);
  const legend = [["", "Succeeded"], ["bad", "Failed, denied, unfinished or changed"], ["doubt", "Paused or not run"], ["good", "Witnessed"], ["unwitnessed", "Not witnessed"]];
  if (calls.some((call) => call.rows[0].attestation === "cosigned")) legend.push(["doubt", "Cosigned, but not checked"]);
  const ledgers = [...Map.groupBy(calls, (call) => call.rows[0].ledger)];
  const ledgerLane = ([name, own]) => lane(`Ledger ${name}`, track(stretchesOf(own, scale)), "lane.ledger");
  const more = ledgers.splice(LANES_AT_FIRST);
  return [
    lane("Calls", columnsOf(calls, scale)),
    ...(runs.length ? [lane("Runs", track([...runBars.values()].map((run) =>
      bar(scale, run.began, endOf(run), barTone(run.status), run.agent))))] : []),
    ledgers.map(ledgerLane),
    more.length > 0 && folded(`And ${counted(more.length, "more ledger")}`, () => more.map(ledgerLane)),
    lane("", element("div.axis.quiet", null, time(scale.first), time(scale.last))),
    element("div.legend.quiet", null, legend.map(([tone, label]) => element("span", null, element(`i.${tone}`), label))),
  ];
}

function drawWaterfall(run) {
  const scale = scaleOf([run, ...run.calls]);
  const depths = new Map();
  const steps = run.calls.slice(0, MOST_STEPS).map((call) => {
    const depth = (depths.get(call.record.parent) ?? -1) + 1;
    const status = statusOf(call);
    depths.set(call.record.call, depth);
    const name = openerOf(call);
    name.style.paddingLeft = `${Math.min(depth, 6) * 14}px`;
    return element("div.step", null, name, element("div.track", null, bar(scale, call.began, endOf(call), barTone(status), status)),
      element("span.quiet", null, status === "ok" ? duration(call.lasted) : inWords(status)));
  });
  const rest = run.calls.length - steps.length;
  return rest ? [...steps, element("p.quiet", null, `Search for ${run.id.slice(0, 12)} to list its other ${counted(rest, "call")}.`)] : steps;
}
