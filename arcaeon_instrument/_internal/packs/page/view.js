// Fills the page with the verdict, the totals and the findings, and starts everything else.

const MOST_FAILURES_AT_FIRST = 6;
// Each kind of finding has the words that follow "3 calls", and the test of a call.
const FINDINGS = [
  ["whose record was changed", isChanged],
  ["started, with no recorded end", ({ record }) => record.status === "unfinished"],
  ["failed", ({ record }) => record.status === "error"],
  ["cancelled", ({ record }) => record.status === "cancelled"],
  ["denied by the policy", ({ record }) => record.status === "denied"],
  ["against the policy, and not stopped by it", (call) => isAgainstPolicy(call) && mayHaveRun(call)],
  ["that never ran for another reason", ({ record }) => record.status === "not_run"],
  ["paused, with no decision here", ({ record }) => record.status === "paused" && !record.decision],
  ["with a person's decision (a pause and its resumption are two calls)", ({ record }) => record.decision],
  ["that a person rejected", ({ record }) => record.decision?.verdict === "rejected"],
  ["whose content was erased", ({ record }) => record.content === "erased"],
  ["whose content is missing", ({ record }) => record.content === "missing"],
  ["whose content is encrypted, and was not checked", ({ record }) => record.content === "encrypted"],
  ["not shown to be witnessed", (call) => !isWitnessed(call)],
];

const mayHaveRun = ({ record }) => record.status !== "not_run" && record.reason !== "proposed";

function setVerdict(state, headline, statements) {
  byId("verdict").dataset.state = state;
  byId("headline").textContent = headline;
  fill(byId("statements"), statements.map((statement) => element("li", null, statement)));
}

function showFailures(failures) {
  const statements = [...failures].map(([text, row]) => [text, row?.call && [" ", openerOf(row.call, "Open that call")]]);
  const rest = statements.splice(MOST_FAILURES_AT_FIRST);
  if (rest.length) {
    statements.push(folded(`And ${number(rest.length)} more`, () => rest.map((each) => element("p", null, each))));
  }
  setVerdict("bad", "This record has been changed. Do not rely on it.", statements);
}

function showVerdict(model, found) {
  if (found.failures.size) return showFailures(found.failures);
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
function doubtsAbout({ calls, linkedCalls, rows, trust, unrecognised }, { lacksEd25519, stores }) {
  const unsigned = rows.filter((row) => !row.attestation).length;
  const unwitnessed = trust && trust.quorum !== "none" ? rows.filter((row) => row.attestation !== "witnessed").length : 0;
  const callsWith = (absence) => new Set(rows.filter((row) => row.absence === absence).map((row) => row.fields.call)).size;
  const [withheldCalls, encryptedCalls] = ["missing", "encrypted"].map(callsWith);
  const withoutPause = [...calls, ...linkedCalls].filter((call) => call.lacksPause).length;
  return [
    !calls.length && "There are no calls to check.",
    lacksEd25519 && "This browser cannot check signatures.",
    !lacksEd25519 && unsigned > 0 && `Not signed yet: ${counted(unsigned, "row")}.`,
    unwitnessed > 0 && `Not shown to be cosigned by the witnesses that the trust file asks for: ${counted(unwitnessed, "row")}.`,
    withheldCalls > 0 && `The content of ${counted(withheldCalls, "call")} is absent, and was not erased.`,
    encryptedCalls > 0
      && `The content of ${counted(encryptedCalls, "call")} is encrypted, and was not checked. This page was made without the content key.`,
    withoutPause > 0 && `The pause before ${counted(withoutPause, "call")} is not here, so a decision may be absent.`,
    stores.size > 1 && "These ledgers are of several stores.",
    unrecognised > 0 && "The store held something that belongs to no ledger, and calls could be hidden there.",
  ].filter(Boolean);
}

function witnessingOf(calls) {
  const count = (attestation) => calls.filter((call) => call.evidence.every((row) => row.attestation === attestation)).length;
  const [witnessed, cosigned] = [count("witnessed"), count("cosigned")];
  if (witnessed === calls.length) return "A witness cosigned all of them.";
  if (witnessed) return `A witness cosigned ${number(witnessed)} of them; the others are not witnessed yet.`;
  if (cosigned) return `${number(cosigned)} of them carry a witness's signature that this page cannot vouch for.`;
  return "No witness has cosigned them, so whoever holds the signing key could have remade the ledger.";
}

function showScope({ filters, made }) {
  const { since, until, on = [], ...others } = filters;
  const parts = [
    ...Object.entries(others).map(([name, values]) => `${inWords(name)} ${[values].flat().join(" or ")}`),
    on.length > 0 && `the days that begin at ${on.map(moment).join(" and ")}`,
    since && `from ${moment(since)}`,
    until && `before ${moment(until)}`,
  ].filter(Boolean);
  byId("scope").textContent = visible(`${parts.length ? `Calls for ${parts.join(", ")}` : "All calls"}. Made ${moment(made)}. Times are UTC.`);
}

function showTotals({ calls, runs }) {
  const having = (status) => calls.filter((call) => call.record.status === status).length;
  const decisions = new Set(calls.map((call) => call.decisionRow).filter(Boolean)).size;
  const totals = { Calls: calls.length, Runs: runs.length, Failed: having("error"), Denied: having("denied"), "Human decisions": decisions };
  byId("totals").replaceChildren(...Object.entries(totals).map(([label, total]) =>
    element("div.card", null, element("dt.quiet", null, label), element("dd", null, number(total)))));
}

function findingsIn({ calls, linkedCalls }) {
  const findings = FINDINGS.map(([words, test]) => ({ words, calls: calls.filter(test) }));
  findings.push({ words: "outside the filters, included for a decision or a subject", calls: linkedCalls });
  return findings.filter((finding) => finding.calls.length);
}

function showFindings({ withOp }, findings, lists) {
  const ofCalls = (finding) => button(`${counted(finding.calls.length, "call")} ${finding.words}`, () => lists.show(finding), "link");
  const ofRows = (op, words) => withOp(op).map((row) => `${row.ledger}: ${words(row.fields)}`);
  const unrecorded = ({ calls }) => (calls == null ? "an unknown number of calls" : counted(calls, "call"));
  const afterDamage = withOp("ledger.open").filter(({ fields }) => fields.reason && fields.reason !== "rotated");
  const items = [
    ...findings.map(ofCalls),
    ...ofRows("gap", (gap) => `${unrecorded(gap)} went unrecorded from ${moment(gap.since)} (${inWords(gap.reason)}).`),
    ...ofRows("chain_break_declared", (row) => `a break was declared at line ${row.orphan_line}: ${row.why}`),
    ...ofRows("retired", (row) => `generation ${row.generation} was retired, with its calls.`),
    ...afterDamage.map((row) => `${row.ledger} was started because the ledger before it was ${row.fields.reason}.`),
  ];
  if (!items.length) items.push("Nothing failed, or is unfinished, denied or erased. There are no gaps or declared breaks.");
  fill(byId("findings"), items.map((item) => element("li", null, item)));
}

try {
  setVerdict("checking", "Checking…", []);
  const model = modelOf(JSON.parse(byId("evidence").textContent));
  showScope(model);
  const found = await check(model, byId("evidence"));
  showTotals(model);
  const findings = findingsIn(model);
  showFindings(model, findings, new Lists(model, findings));
  fill(byId("timeline"), drawTimeline(model));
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
