// Puts calls and runs together from the same text that check.js checks.

// JavaScript would round a long number, such as an account number, so its digits are kept as they are.
const keepDigits = (key, value, context) =>
  typeof value === "number" && context && String(value) !== context.source ? JSON.rawJSON(context.source) : value;

function contentOf(row) {
  if (row?.envelope == null) return { data: {} };
  try {
    return (row.content ??= JSON.parse(row.envelope, /\d{16}/.test(row.envelope) ? keepDigits : undefined));
  } catch {
    return { data: {} }; // Such an envelope fails the check of its digest too.
  }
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

function modelOf(excerpt) {
  const ledgers = excerpt.ledgers.map(({ name, rows, proofs }) => ({
    name,
    proofs,
    rows: rows.map(([position, text, envelope]) => {
      const [namespace, generation = 1] = name.split("@");
      return { ledger: name, namespace, generation: Number(generation), position, text, envelope, fields: JSON.parse(text) };
    }),
  }));
  const rows = ledgers.flatMap((ledger) => ledger.rows);
  const withOp = (op) => rows.filter((row) => row.fields.op === op);
  const wasErased = erasureTest(withOp("erased"));
  const groups = new Map();
  for (const row of rows) {
    const { op, call, run } = row.fields;
    const key = call ? `${row.namespace} ${call}` : op === "run.start" || op === "run.end" ? run : null;
    if (key) groups.set(key, Object.assign(groups.get(key) ?? {}, { [op]: row }));
  }
  const calls = [...groups.values()].filter((group) => group["tool.start"] ?? group["tool.end"])
    .map((group) => callOf(group, groups, wasErased)).sort((one, other) => (one.at < other.at ? -1 : 1));
  const runs = new Map();
  for (const call of calls.filter((each) => each.run)) {
    if (!runs.has(call.run)) runs.set(call.run, runOf(call, groups.get(call.run) ?? {}));
    runs.get(call.run).calls.push(call);
  }
  const withheld = rows.filter((row) => row.fields.call && row.envelope === null && !wasErased(row));
  return { ...excerpt, ledgers, rows, withheld, calls, runs: [...runs.values()], withOp };
}

function callOf(group, groups, wasErased) {
  const rows = Object.values(group);
  const [start, end] = [group["tool.start"]?.fields ?? {}, group["tool.end"]?.fields ?? {}];
  const [asked, answered] = [contentOf(group["tool.start"]), contentOf(group["tool.end"])];
  const data = { ...answered.data, ...asked.data };
  const pause = group.decision ? group : groups.get(`${rows[0].namespace} ${start.resumes}`);
  const absent = rows.filter((row) => row.envelope === null);
  const isErased = absent.length > 0 && absent.every(wasErased);
  const at = start.at ?? end.ts;
  return {
    rows, start, end, data, at, isErased,
    isWithheld: absent.length > 0 && !isErased,
    id: start.call ?? end.call,
    run: start.run ?? end.run,
    tool: String(data.tool ?? start.tool ?? end.tool),
    status: end.status ?? "unfinished",
    subject: asked.subject ?? answered.subject ?? (start.subject ? `pseudonym ${start.subject.slice(0, 8)}` : ""),
    began: Date.parse(at),
    lasted: end.duration_us / 1000,
    policy: end.policy ?? start.policy,
    decision: pause?.decision && {
      verdict: pause.decision.fields.verdict,
      proposed: contentOf(pause["tool.start"]).data.arguments,
      ...contentOf(pause.decision).data,
    },
  };
}

function runOf(call, group) {
  const [start, record] = [group["run.start"]?.fields ?? {}, group["run.end"]?.fields.record ?? {}];
  return {
    record,
    id: call.run,
    agent: start.agent ?? record.agent ?? "Run",
    status: record.status ?? "unfinished",
    at: start.at ?? call.at,
    began: Date.parse(start.at ?? call.at),
    lasted: (record.ended - record.started) * 1000,
    calls: [],
  };
}
