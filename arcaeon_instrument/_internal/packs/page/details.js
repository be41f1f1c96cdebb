// Shows one call in full, in a dialog or on paper.

const ATTESTATION_WORDS = {
  witnessed: "signed, and cosigned by a witness",
  cosigned: "signed; its cosignature was not checked",
  signed: "signed, not witnessed",
};
const CONTENT_WORDS = {
  intact: "intact",
  erased: "erased",
  missing: "missing, and not erased",
  encrypted: "encrypted, and not checked",
};

const exactTime = (timestamp) => timestamp && `${String(timestamp).replace("T", " ").replace("Z", "")} UTC`;

// Each field has its key in a call's `record`, its label, and perhaps a function that puts its value into words.
const FACTS = [
  ["started", "Started", exactTime],
  ["ended", "Ended", exactTime],
  ["duration_us", "Duration", (microseconds) => duration(microseconds / 1000)],
  ["reason", "Reason"],
  ["subjects", "Subject", (_, call) => subjectNames(call).join(", ") || null],
  ["on_behalf_of", "On behalf of"],
  ["approver", "Approver"],
  ["namespace", "Namespace"],
  ["authority.principal", "Principal"],
  ["agent_version", "Agent version"],
  ["authority.capability_version", "Permissions"],
  ["policy.verdict", "Policy verdict"],
  ["policy.rule", "Policy rule"],
  ["model", "Model"],
  ["provider", "Provider"],
  ["conversation", "Conversation"],
];
const DECISION_FIELDS = [
  ["decision.verdict", "Decision"],
  ["decision.approver", "Decided by"],
  ["decision.at", "Decided at", exactTime],
  ["decision.proposed_tool", "Proposed tool"],
  ["decision.proposed", "Proposed"],
  ["decision.tool", "Tool changed to"],
  ["decision.arguments", "Edited to"],
  ["decision.response", "Full answer"],
];
const VALUES = [
  ["arguments", "Arguments"],
  ["result", "Result"],
  ["error_type", "Type of error"],
  ["error", "Error"],
  ["output", "The model was told"],
  ["artifact", "Other output"],
  ["attachments", "Attachments"],
  ["attributes", "Attributes"],
  ["notes", "Notes"],
  ["absent", "Not recorded"],
];
const REFERENCES = [
  ["call", "Call"],
  ["run", "Run"],
  ["parent", "Parent call"],
  ["resumes", "Resumes"],
  ["tool_call_id", "Model's request"],
  ["host_run_id", "Framework's run"],
  ["trace_id", "Trace"],
  ["span_id", "Span"],
  ["via", "Seen through"],
  ["observed", "Recorded", (when) => `${when} the tool had run`],
  ["authority.time_source", "Clock"],
  ["authority.tool_schema_hash", "Tool schema"],
  ["policy.digest", "Policy"],
  ["content", "Content", (state, call) => (isChanged(call) ? "not to be relied on" : CONTENT_WORDS[state])],
  ["call", "Record", (_, call) => call.evidence.map(standingOf).join("\n")],
];

// Returns the path, the label and the value of each of these fields that the call has.
function fieldsOf(call, fields) {
  return fields.flatMap(([path, label, inWords = (value) => value]) => {
    const given = path.split(".").reduce((outer, key) => outer?.[key], call.record);
    const value = given == null ? null : inWords(given, call);
    return value == null ? [] : [{ path, label, value }];
  });
}

function standingOf(row) {
  const standing = row.fault ?? ATTESTATION_WORDS[row.attestation] ?? "not signed";
  return `${row.ledger} row ${number(row.position + 1)}: ${standing}`;
}

function subjectNames({ record, pseudonyms }) {
  return record.subjects.map((name) => (pseudonyms.includes(name) ? `pseudonym ${name.slice(0, 12)}` : name));
}

const openerOf = (call, text = call.record.tool) => button(cut(text, 80), () => showDetails(call), "link");

// A changed call must not look sound, whatever status it claims.
const statusOf = (call) => (isChanged(call) ? "changed" : call.record.status);

function decisionInWords({ verdict, approver, proposed, proposed_tool, tool, arguments: edited }) {
  const by = approver == null ? "" : ` by ${inOneLine(approver)}`;
  if (edited === undefined && tool === undefined) return `${verdict}${by}`;
  const [before, after] = [[proposed_tool, proposed], [tool, edited]]
    .map((parts) => cut(parts.filter((part) => part !== undefined).map(inOneLine).join(" "), 120));
  return `${verdict}${by}, from ${before} to ${after}`;
}

// Returns the caveats without which the call's outcome would mislead.
function remarksOn(call) {
  const { decision, approver, reason, error_type, notes, content } = call.record;
  return [
    isChanged(call) && "its record was changed",
    decision ? decisionInWords(decision) : (reason ?? error_type) && inWords(inOneLine(reason ?? error_type)),
    !decision && approver != null && `approver ${inOneLine(approver)}`,
    call.lacksPause && "the pause before it, and any decision on that, is not here",
    isAgainstPolicy(call) && "against the policy",
    notes?.ran_with !== undefined && "ran with other arguments",
    content !== "intact" && `content ${content}`,
  ].filter(Boolean).join("; ");
}

const isAgainstPolicy = ({ record }) => record.status !== "denied" && record.policy?.verdict === "denied";

function listOf(call, fields, style) {
  const entries = fieldsOf(call, fields).map(({ path, label, value }) =>
    element("div", null, element("dt", null, label), element("dd", { dataset: { field: path } }, drawValue(value))));
  return entries.length > 0 && element(`dl.${style}`, null, entries);
}

function drawCall(call) {
  const warning = `This is not what was signed. It claims the status "${call.record.status}". Do not rely on anything below.`;
  const remarks = remarksOn(call);
  return element("article", null,
    element("h2", null, element("span", { dataset: { field: "tool" } }, call.record.tool), " ", badge(statusOf(call))),
    isChanged(call) ? element("p.warning.bad", null, warning) : remarks && element("p.warning.doubt", null, remarks),
    listOf(call, FACTS, "facts"),
    listOf(call, VALUES, "values"),
    listOf(call, DECISION_FIELDS, "values"),
    listOf(call, REFERENCES, "references"));
}

function showDetails(call) {
  const close = element("form", { method: "dialog" }, element("button", null, "Close"));
  byId("details").replaceChildren(close, drawCall(call));
  byId("details").showModal();
}

// Returns everything that the page can show about a call, in the spellings of the table and of the details.
function searchableText(call) {
  const fields = fieldsOf(call, [...FACTS, ...VALUES, ...DECISION_FIELDS, ...REFERENCES]);
  const values = fields.map(({ value }) => inOneLine(value));
  return [call.record.tool, inWords(statusOf(call)), remarksOn(call), ...values].map(visible).join("\n").toLowerCase();
}
