// Fills the page: the verdict, the totals, the findings, and the lists that the filters narrow.

const PAGE = { calls: 100, runs: 5 };
const MOST_PRINTED = 2000;
const CHOICES = { tool: (call) => call.tool, status: (call) => call.status, subject: (call) => call.subject, day: (call) => call.at.slice(0, 10) };

function setVerdict(state, headline, statements) {
  byId("verdict").dataset.state = state;
  byId("headline").textContent = headline;
  byId("statements").replaceChildren(...statements.map((text) => element("li", null, text)));
}

function showVerdict(model, found) {
  const { failures } = found;
  if (failures.length) {
    const more = failures.length > 6 ? [`And ${number(failures.length - 6)} more.`] : [];
    return setVerdict("bad", "This record has been changed. Do not rely on it.", [...failures.slice(0, 6), ...more]);
  }
  const { calls, opening, trust } = model;
  const doubts = doubtsAbout(model, found);
  const signer = trust?.logs
    ? "The signatures were checked with the trust file that this page was made with."
    : "The signatures were checked with the keys beside the ledgers, which does not show whose keys those are.";
  const completeness = opening
    ? "The pack holds the ledgers whole, so its verifier can show that no call was left out. This page checks neither that nor the day seals."
    : "Calls may have been left out: only a complete evidence pack rules that out. Day seals are not checked here.";
  let headline = `These ${number(calls.length)} calls match their signed record.`;
  if (calls.length === 1) headline = "This call matches its signed record.";
  if (doubts.length) headline = "This record could be checked only in part.";
  const statements = calls.length ? [...doubts, signer, witnessingOf(calls), completeness] : [...doubts, completeness];
  setVerdict(doubts.length ? "doubt" : "good", headline, statements);
}

// Lists what could not be checked.
function doubtsAbout({ calls, rows, withheld, trust, unrecognised }, { lacksEd25519, stores }) {
  const unsigned = rows.filter((row) => !row.attestation).length;
  const unwitnessed = trust && trust.quorum !== "none" ? rows.filter((row) => row.attestation !== "witnessed").length : 0;
  const withheldCalls = new Set(withheld.map((row) => row.fields.call)).size;
  return [
    !calls.length && "There are no calls to check.",
    lacksEd25519 && "This browser cannot check signatures.",
    !lacksEd25519 && unsigned > 0 && `Not signed yet: ${counted(unsigned, "row")}.`,
    unwitnessed > 0 && `Not shown to be cosigned by the witnesses that the trust file asks for: ${counted(unwitnessed, "row")}.`,
    withheldCalls > 0 && `The content of ${counted(withheldCalls, "call")} is absent, and was not erased.`,
    stores.size > 1 && "These ledgers are of several stores.",
    unrecognised > 0 && "The store held something that belongs to no ledger, and calls could be hidden there.",
  ].filter(Boolean);
}

function witnessingOf(calls) {
  const count = (attestation) => calls.filter((call) => call.rows.every((row) => row.attestation === attestation)).length;
  const [witnessed, cosigned] = [count("witnessed"), count("cosigned")];
  if (witnessed === calls.length) return "A witness cosigned all of them.";
  if (witnessed) return `A witness cosigned ${number(witnessed)} of them; the others are not witnessed yet.`;
  if (cosigned) return `${number(cosigned)} of them carry a witness's signature that this page cannot vouch for.`;
  return "No witness has cosigned them, so whoever holds the signing key could have remade the ledger.";
}

function showScope({ filters, made }) {
  const { since, until, ...others } = filters;
  const parts = [
    ...Object.entries(others).map(([name, value]) => `${name} ${value}`),
    since && `from ${moment(since)}`,
    until && `before ${moment(until)}`,
  ].filter(Boolean);
  byId("scope").textContent = visible(`${parts.length ? `Calls for ${parts.join(", ")}` : "All calls"}. Made ${moment(made)}. Times are UTC.`);
}

function showTotals({ calls, runs }) {
  const having = (status) => calls.filter((call) => call.status === status).length;
  const decisions = calls.filter((call) => call.rows.some((row) => row.fields.op === "decision")).length;
  const totals = { Calls: calls.length, Runs: runs.length, Failed: having("error"), Denied: having("denied"), "Human decisions": decisions };
  byId("totals").replaceChildren(...Object.entries(totals).map(([label, total]) =>
    element("div.card", null, element("dt.quiet", null, label), element("dd", null, number(total)))));
}

function showFindings({ calls, withOp }) {
  const ofCalls = (test, words) => {
    const found = calls.filter(test);
    const named = found.slice(0, 5).flatMap((call, at) => [at ? ", " : ": ", openerOf(call)]);
    return found.length ? [[`${counted(found.length, "call")} ${words}`, ...named, found.length > 5 ? ", …" : ""]] : [];
  };
  const ofRows = (op, words) => withOp(op).slice(0, 50).map((row) => [`${row.ledger}: ${words(row.fields)}`]);
  const findings = [
    ...ofCalls((call) => call.status === "unfinished", "started, with no recorded end"),
    ...ofCalls((call) => call.status === "denied", "denied by the policy"),
    ...ofCalls((call) => call.status !== "denied" && call.policy?.verdict === "denied" && call.end.reason !== "proposed", "against the policy, and not stopped by it"),
    ...ofCalls((call) => call.status === "paused" && call.decision?.verdict === "rejected", "rejected by a person"),
    ...ofCalls((call) => call.isErased, "whose content was erased"),
    ...ofRows("gap", (gap) => `${gap.calls == null ? "an unknown number of calls" : counted(gap.calls, "call")} went unrecorded from ${moment(gap.since)} (${gap.reason}).`),
    ...ofRows("chain_break_declared", (row) => `a break was declared at line ${row.orphan_line}: ${row.why}`),
    ...ofRows("retired", (row) => `generation ${row.generation} was retired, with its calls.`),
    ...withOp("ledger.open").filter(({ fields }) => fields.reason && fields.reason !== "rotated")
      .map((row) => [`${row.ledger} was started because the ledger before it was ${row.fields.reason}.`]),
  ];
  const none = [["Nothing is unfinished, denied or erased, and there are no gaps or declared breaks."]];
  byId("findings").replaceChildren(...(findings.length ? findings : none).map((parts) => element("li", null, parts)));
}

function rowOf(call) {
  const { arguments: given, result, error } = call.data;
  const listed = given?.constructor === Object ? Object.entries(given).map(([name, value]) => `${name}=${spelled(value)}`).join(" ") : spelled(given);
  const remarks = remarksOn(call);
  return element(isAltered(call) ? "tr.bad" : "tr", null,
    element("td", null, moment(call.at)), element("td", null, openerOf(call)), element("td", null, badge(call.status)),
    element("td", null, cut(call.subject, 60)), element("td.value", null, cut(listed, 140)),
    element("td", null, remarks && element("b", null, `${remarks}. `), cut(spelled(error ?? result), 140)));
}

function entryOf(run, open) {
  const { tokens, tool_calls: all } = run.record;
  const calls = all > run.calls.length ? `${run.calls.length} of ${counted(all, "call")}` : counted(run.calls.length, "call");
  const about = [moment(run.at), duration(run.lasted), calls, tokens != null && counted(tokens, "token")].filter(Boolean).join(" · ");
  const entry = element("details", { open }, element("summary", null, element("b", null, run.agent), badge(run.status), element("span.quiet", null, about)));
  const fill = () => entry.open && entry.children.length === 1 && entry.append(...drawWaterfall(run));
  entry.ontoggle = fill;
  fill();
  return entry;
}

function showLists(model) {
  let most = { ...PAGE };
  const searchable = (call) => (call.text ??= [call.id, call.run, call.tool, spelled(call.data), call.decision?.verdict].join(" ").toLowerCase());
  const draw = () => {
    const text = byId("text").value.toLowerCase();
    const chosen = Object.entries(CHOICES).map(([id, valueOf]) => [byId(id).value, valueOf]).filter(([value]) => value);
    const calls = model.calls.filter((call) => chosen.every(([value, valueOf]) => valueOf(call) === value) && (!text || searchable(call).includes(text)));
    const inRuns = new Set(calls.map((call) => call.run));
    const runs = model.runs.filter((run) => inRuns.has(run.id));
    byId("calls").replaceChildren(...calls.slice(0, most.calls).map(rowOf));
    byId("runs").replaceChildren(...runs.slice(0, most.runs).map((run, at) => entryOf(run, at === 0)));
    const narrowed = calls.length < model.calls.length ? ` that match the filters, out of ${number(model.calls.length)}` : "";
    byId("shown").textContent = `Showing ${number(Math.min(most.calls, calls.length))} of ${counted(calls.length, "call")}${narrowed}.`;
    byId("more-calls").hidden = calls.length <= most.calls;
    byId("more-runs").hidden = runs.length <= most.runs;
    byId("runs-card").hidden = !runs.length;
  };
  const drawWith = (limits) => {
    most = { ...most, ...limits };
    draw();
  };
  for (const [id, valueOf] of Object.entries(CHOICES)) {
    const values = [...new Set(model.calls.map(valueOf))].filter(Boolean).sort().slice(0, 2000);
    byId(id).replaceChildren(element("option", { value: "" }, "All"), ...values.map((value) => element("option", { value }, cut(value, 60))));
  }
  Object.assign(byId("filters"), {
    oninput: () => drawWith(PAGE),
    onreset: () => void setTimeout(drawWith, 0, PAGE),
    onsubmit: (event) => event.preventDefault(),
  });
  byId("more-calls").onclick = () => drawWith({ calls: most.calls + 5 * PAGE.calls });
  byId("more-runs").onclick = () => drawWith({ runs: most.runs + 10 * PAGE.runs });
  Object.assign(window, { onbeforeprint: () => drawWith({ calls: MOST_PRINTED }), onafterprint: () => drawWith(PAGE) });
  draw();
}

try {
  setVerdict("checking", "Checking…", []);
  const model = modelOf(JSON.parse(byId("evidence").textContent));
  showScope(model);
  const found = await check(model, byId("evidence"));
  showTotals(model);
  showFindings(model);
  byId("timeline").replaceChildren(...drawTimeline(model));
  showLists(model);
  const besideLedgers = model.ledgers.flatMap((ledger) => ledger.proofs.map((proof) => proof.vkey));
  // These are the keys that the checks used, so that a reader compares the right ones.
  const keys = new Set([...(model.trust?.logs ?? besideLedgers), ...model.witnesses]);
  byId("keys").replaceChildren(...[...keys].filter(Boolean).map((key) => element("li", null, element("code", null, key))));
  byId("record").hidden = false;
  showVerdict(model, found);
} catch (error) {
  if (crypto.subtle) setVerdict("bad", "This record cannot be read. Do not rely on it.", [String(error)]);
  else setVerdict("doubt", "This record cannot be checked here.", ["Save the page and open that file, or load it over HTTPS."]);
}
