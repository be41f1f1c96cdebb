// Puts calls and runs together from the same text that check.js checks. A call's `record` has the keys and the
// values of `log --full`, and a test holds the two together.

// These values of an envelope have keys of their own in a record. Any other is one of its adapter's notes.
const NOT_NOTES = new Set([
  "arguments", "result", "error", "error_type", "output", "artifact", "attachments", "absent", "tool", "tool_call_id",
  "model", "provider", "host_run_id", "conversation", "approver", "on_behalf_of", "attributes",
]);

// JavaScript would round a long number, such as an account number, so its digits are kept as they are.
const keepDigits = (key, value, context) =>
  typeof value === "number" && context && String(value) !== context.source ? JSON.rawJSON(context.source) : value;
const parsed = (text) => JSON.parse(text, /\d{16}|\d[.e]/.test(text) ? keepDigits : undefined);

function contentOf(row) {
  if (row?.envelope == null) return { data: {} };
  try {
    return (row.content ??= { data: {}, ...parsed(row.envelope) });
  } catch {
    return { data: {} }; // Such an envelope fails the check of its digest too.
  }
}

// This returns the subjects that a row or an envelope names.
function subjectsOf({ subject, subjects }) {
  return [...new Set([subject ?? [], subjects ?? []].flat().map(String))];
}

const isLater = (one, other) => (one.generation - other.generation || one.position - other.position) > 0;

// Returns a function that says whether a row's content was erased. Only a later row of its own namespace counts.
function erasureTest(erasedRows) {
  const newest = new Map();
  for (const row of erasedRows) {
    const { digests = [], days = [], ts } = row.fields;
    // A day can be erased only once it is over.
    for (const name of [...digests, ...days.filter((day) => day < ts.slice(0, 10))]) {
      const key = `${row.namespace} ${name}`;
      if (!newest.has(key) || isLater(row, newest.get(key))) newest.set(key, row);
    }
  }
  return (row) => [row.fields.artefact?.digest, row.fields.artefact?.source_meta?.day]
    .some((name) => isLater(newest.get(`${row.namespace} ${name}`) ?? row, row));
}

function ledgerOf({ name, rows, proofs, encrypted }) {
  const unread = new Set(encrypted);
  const [namespace, generation = 1] = name.split("@");
  const where = { ledger: name, namespace, generation: Number(generation) };
  return {
    name,
    proofs,
    rows: rows.map(([position, text, envelope]) => (
      { ...where, position, text, envelope, fields: JSON.parse(text), isEncrypted: unread.has(position) }
    )),
  };
}

function modelOf(excerpt) {
  const ledgers = excerpt.ledgers.map(ledgerOf);
  const rows = ledgers.flatMap((ledger) => ledger.rows);
  const withOp = (op) => rows.filter((row) => row.fields.op === op);
  const wasErased = erasureTest(withOp("erased"));
  for (const row of rows.filter((each) => each.fields.call && each.envelope === null)) {
    row.absence = wasErased(row) ? "erased" : row.isEncrypted ? "encrypted" : "missing";
  }

  const byCall = Map.groupBy(rows.filter((row) => row.fields.call), (row) => `${row.namespace} ${row.fields.call}`);
  const everyCall = [...byCall.values()]
    .filter((own) => rowWith("tool.start", own) ?? rowWith("tool.end", own))
    .map((own) => callOf(own, (id) => byCall.get(`${own[0].namespace} ${id}`) ?? []))
    .sort((one, other) => (one.at < other.at ? -1 : Number(one.at > other.at)));
  const linked = new Set(excerpt.linked);
  const calls = everyCall.filter((call) => !linked.has(call.key));

  const byRun = Map.groupBy([...withOp("run.start"), ...withOp("run.end")], (row) => row.fields.run);
  const runs = [...Map.groupBy(calls.filter((call) => call.record.run), (call) => call.record.run)]
    .map(([id, own]) => runOf(id, own, byRun.get(id) ?? []));
  const linkedCalls = everyCall.filter((call) => linked.has(call.key));
  return { ...excerpt, ledgers, rows, withOp, calls, linkedCalls, runs };
}

const rowWith = (op, rows) => rows.find((row) => row.fields.op === op);

// `rowsOf` gives the rows of another call of the same namespace.
function callOf(rows, rowsOf) {
  const start = rowWith("tool.start", rows)?.fields ?? {};
  const end = rowWith("tool.end", rows)?.fields ?? {};
  const decided = rowWith("decision", rows) ? rows : rowsOf(start.resumes);
  const record = { ...recordOf(rows, start, end), decision: decisionIn(decided) };
  const sources = sourcesOf(rows, rowsOf);
  if (!rowWith("tool.start", rows)?.absence) sources.forEach((source) => inheritValues(record, source));
  const at = start.at ?? end.ts;
  const call = {
    rows,
    record,
    at,
    key: `${record.namespace} ${record.call}`,
    // The page shows something from each of these rows, so a change in any of them changes this call.
    evidence: [...new Set([...rows, ...decided, ...sources])],
    decisionRow: decided.findLast((row) => row.fields.op === "decision"),
    lacksPause: Boolean(start.resumes) && !rowWith("tool.start", rowsOf(start.resumes)),
    pseudonyms: rows.flatMap((row) => subjectsOf(row.fields)),
    began: Date.parse(at),
    lasted: end.duration_us / 1000,
  };
  for (const row of rows) row.call = call;
  return call;
}

function recordOf(rows, start, end) {
  const asked = contentOf(rowWith("tool.start", rows));
  const answered = contentOf(rowWith("tool.end", rows));
  const contexts = rows.filter((row) => row.fields.op === "tool.context");
  const added = contentOf(contexts.at(-1));
  // Some values, even the arguments, may be known only at the end, or later still.
  const known = { ...added.data, ...answered.data, ...asked.data };
  const attributes = added.data.attributes ?? answered.data.attributes;
  if (attributes) known.attributes = attributes;
  const absences = rows.filter((row) => row.fields.op !== "decision").map((row) => row.absence);
  const values = Object.entries(known).filter(([name]) => NOT_NOTES.has(name));
  const notes = Object.entries(known).filter(([name]) => !NOT_NOTES.has(name));
  return {
    ...Object.fromEntries(values),
    ...start,
    namespace: rows[0].namespace,
    call: start.call ?? end.call,
    run: start.run ?? end.run,
    tool: String(known.tool ?? start.tool ?? end.tool),
    status: end.status ?? "unfinished",
    reason: end.reason,
    started: start.at,
    ended: start.at && end.duration_us != null ? later(start.at, end.duration_us) : end.ts,
    duration_us: end.duration_us,
    subjects: [asked, answered, start, end, ...contexts.flatMap((row) => [contentOf(row), row.fields])]
      .map(subjectsOf).find((names) => names.length) ?? [],
    agent_version: start.authority?.agent_version,
    policy: end.policy ?? start.policy,
    absent: known.absent && { ...asked.data.absent, ...answered.data.absent },
    notes: notes.length ? Object.fromEntries(notes) : undefined,
    content: ["missing", "erased", "encrypted"].find((absence) => absences.includes(absence)) ?? "intact",
  };
}

// A Date holds only milliseconds, so the microseconds are added apart.
function later(timestamp, microseconds) {
  const total = Number(timestamp.slice(20, 26)) + microseconds;
  const second = new Date(Date.parse(`${timestamp.slice(0, 19)}Z`) + Math.floor(total / 1e6) * 1000);
  return `${second.toJSON()?.slice(0, 19)}.${String(total % 1e6).padStart(6, "0")}Z`;
}

// Returns the last decision among a call's rows. There may be several, if a person was asked again.
function decisionIn(rows) {
  const row = rows.findLast((each) => each.fields.op === "decision");
  if (!row) return undefined;
  const { approver, tool, arguments: edited, response } = contentOf(row).data;
  const start = rowWith("tool.start", rows);
  return {
    verdict: row.fields.verdict,
    at: row.fields.ts,
    approver,
    proposed_tool: tool !== undefined && tool !== start?.fields.tool ? start?.fields.tool : undefined,
    proposed: contentOf(start).data.arguments,
    tool: tool === start?.fields.tool ? undefined : tool,
    arguments: edited,
    response,
  };
}

// An agent that cannot read content names the earlier call that has its private values. This returns the start
// rows of such calls, nearest first.
function sourcesOf(rows, rowsOf) {
  const sources = new Set();
  let start = rowWith("tool.start", rows);
  while ((start = rowWith("tool.start", rowsOf(start?.fields.values_from))) && !sources.has(start)) sources.add(start);
  return [...sources];
}

function inheritValues(record, source) {
  const content = contentOf(source);
  const [pseudonyms, ids] = [subjectsOf(source.fields), subjectsOf(content)];
  record.subjects = record.subjects.map((name) => ids[pseudonyms.indexOf(name)] ?? name);
  record.on_behalf_of ??= content.data.on_behalf_of;
  if (content.data.attributes) record.attributes = { ...content.data.attributes, ...record.attributes };
}

function runOf(id, calls, rows) {
  const start = rowWith("run.start", rows)?.fields ?? {};
  const record = rowWith("run.end", rows)?.fields.record ?? {};
  const at = start.at ?? calls[0].at;
  return {
    id,
    calls,
    record,
    at,
    agent: start.agent ?? record.agent ?? "Run",
    status: record.status ?? "unfinished",
    isChanged: () => rows.some((row) => row.fault),
    began: Date.parse(at),
    lasted: (record.ended - record.started) * 1000,
  };
}

// These two are known only after check.js has run.
const isChanged = (call) => call.evidence.some((row) => row.fault);
const isWitnessed = (call) => call.evidence.every((row) => row.attestation === "witnessed" && !row.fault);
