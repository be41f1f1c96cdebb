// The lists of calls and runs: their filters, their pages, and their form on paper.

const CALLS_ON_A_PAGE = 100;
const RUNS_AT_FIRST = 5;
const MORE_RUNS = 50;
const MOST_PRINTED = 2000;
const LONGEST_CELL = 160;
// For each drop-down list, this gives the values under which a call is listed.
const CHOICES = {
  namespace: (call) => [call.record.namespace],
  tool: (call) => [call.record.tool],
  status: (call) => [statusOf(call)],
  subject: subjectNames,
  day: (call) => [call.at.slice(0, 10)],
};

// The same id may mean different people in two namespaces, so a page with several names each call's own.
function rowOf(call, showsNamespace) {
  const { arguments: given, result, error } = call.record;
  const remarks = remarksOn(call);
  const cell = (label, ...content) => element("td", { dataset: { label } }, content);
  const short = (value) => cut(inOneLine(value), LONGEST_CELL);
  return element(isChanged(call) ? "tr.bad" : "tr", null,
    cell("Started", moment(call.at)),
    cell("Tool", openerOf(call), showsNamespace && element("div.quiet", null, call.record.namespace)),
    cell("Status", badge(statusOf(call))),
    cell("Subject", cut(subjectNames(call).join(", "), LONGEST_CELL)),
    cell("Arguments", short(given)),
    cell("Outcome", remarks && element("b", null, `${remarks}. `), short(error ?? result)));
}

function summaryOf(run) {
  const { tokens, tool_calls: all } = run.record;
  const shown = run.calls.length;
  const about = [
    moment(run.at),
    duration(run.lasted),
    all > shown ? `${number(shown)} of ${counted(all, "call")}` : counted(shown, "call"),
    tokens != null && counted(tokens, "token"),
    run.id,
  ];
  const status = run.isChanged() ? "changed" : run.status;
  return [element("b", null, run.agent), badge(status), element("span.quiet", null, about.filter(Boolean).join(" · "))];
}

class Lists {
  constructor(model, findings) {
    this.model = model;
    this.findings = findings;
    this.hasSeveralNamespaces = new Set(model.calls.flatMap(CHOICES.namespace)).size > 1;
    for (const [id, valuesOf] of Object.entries(CHOICES)) {
      const values = [...new Set(model.calls.flatMap(valuesOf))].filter(Boolean).sort();
      this.offer(id, values.map((value) => [value, cut(value, 60)]));
    }
    this.offer("finding", findings.map(({ words }) => [words, words]));
    Object.assign(byId("filters"), {
      oninput: () => this.filter(),
      onreset: () => void setTimeout(() => this.filter()), // The form is cleared only after this event.
      onsubmit: (event) => event.preventDefault(),
    });
    byId("more-runs").onclick = () => this.drawRuns(byId("runs").children.length + MORE_RUNS);
    window.onbeforeprint = () => this.drawForPrinting();
    window.onafterprint = () => byId("printed").replaceChildren();
    this.filter();
  }

  offer(id, options) {
    fill(byId(id), [["", "All"], ...options].map(([value, text]) => element("option", { value }, text)));
  }

  // Lists the calls of one finding, and nothing else.
  show(finding) {
    byId("filters").reset();
    byId("finding").value = finding.words;
    this.filter();
    byId("calls-title").scrollIntoView();
  }

  filter() {
    const finding = this.findings.find(({ words }) => words === byId("finding").value);
    const chosen = Object.entries(CHOICES).filter(([id]) => byId(id).value);
    const words = byId("text").value.toLowerCase().split(/\s+/).filter(Boolean);
    this.calls = (finding?.calls ?? this.model.calls).filter((call) =>
      chosen.every(([id, valuesOf]) => valuesOf(call).includes(byId(id).value))
      && words.every((word) => (call.text ??= searchableText(call)).includes(word)));
    const inRuns = new Set(this.calls.map((call) => call.record.run));
    this.runs = this.model.runs.filter((run) => inRuns.has(run.id));
    if (byId("order").value === "newest") {
      this.calls.reverse();
      this.runs.reverse();
    }
    this.drawRuns(RUNS_AT_FIRST);
    this.drawPage(1);
  }

  drawRuns(most) {
    const shown = this.runs.slice(0, most);
    fill(byId("runs"), shown.map((run, at) => folded(summaryOf(run), () => drawWaterfall(run), at === 0)));
    byId("runs-shown").textContent = `Showing ${number(shown.length)} of ${counted(this.runs.length, "run")}.`;
    byId("more-runs").hidden = shown.length === this.runs.length;
    byId("runs-card").hidden = !shown.length;
  }

  drawPage(page) {
    const last = Math.ceil(this.calls.length / CALLS_ON_A_PAGE);
    const skipped = (page - 1) * CALLS_ON_A_PAGE;
    const shown = this.calls.slice(skipped, skipped + CALLS_ON_A_PAGE);
    const range = last > 1 ? `${number(skipped + 1)} to ${number(skipped + shown.length)} of ` : "";
    byId("shown").textContent = `Showing ${range}${this.matching()}. "…" marks a cut value. Open a call to read all of it.`;
    fill(byId("calls"), shown.map((call) => rowOf(call, this.hasSeveralNamespaces)));
    const step = (text, to) => {
      const go = () => {
        this.drawPage(to);
        byId("calls-title").focus();
      };
      return Object.assign(button(text, go), { disabled: to === page || to < 1 || to > last });
    };
    const place = element("span.quiet", null, `Page ${number(page)} of ${number(last)}`);
    fill(byId("pages"), last > 1 ? [step("First", 1), step("Previous", page - 1), place, step("Next", page + 1), step("Last", last)] : []);
  }

  matching() {
    const used = [...byId("filters").querySelectorAll("input, select:not(#order)")].filter(({ value }) => value);
    if (!used.length) return counted(this.calls.length, "call");
    const filters = used.map(({ labels, value }) => `${labels[0].firstChild.data.trim().toLowerCase()} "${visible(value)}"`);
    return `${counted(this.calls.length, "call")} with ${filters.join(", ")}, out of ${number(this.model.calls.length)}`;
  }

  // Paper has no dialogs, so every run is listed, and every call is written out in full.
  drawForPrinting() {
    const calls = this.calls.slice(0, MOST_PRINTED);
    const inRuns = new Set(calls.map((call) => call.record.run));
    const runs = this.runs.filter((run) => inRuns.has(run.id));
    const isCut = calls.length < this.calls.length;
    const limit = isCut && element("p.warning.bad", null,
      `Only the first ${number(MOST_PRINTED)} calls are printed. Use the filters to print the others.`);
    fill(byId("printed"), [
      runs.length > 0 && [element("h2", null, "Runs"), runs.map((run) => element("p.run", null, summaryOf(run)))],
      element("h2", null, this.matching()),
      limit,
      calls.map(drawCall),
    ]);
  }
}
