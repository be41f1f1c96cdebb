// The page's own checks: digests of content, RFC 6962 roots, and C2SP signatures. They repeat `packs/check.py`.

const utf8 = (text) => new TextEncoder().encode(text);
const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const HEX = Array.from({ length: 256 }, (_, byte) => byte.toString(16).padStart(2, "0"));
const hex = (bytes) => bytes.reduce((text, byte) => text + HEX[byte], "");

async function sha256(...parts) {
  const joined = new Uint8Array(parts.reduce((length, part) => length + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    joined.set(part, offset);
    offset += part.length;
  }
  return new Uint8Array(await crypto.subtle.digest("SHA-256", joined));
}

// Returns the root of a tree of `size` leaves. `rows` are the known leaves, in order of position. `hashes` are the
// roots of the subtrees that hold none of them, from left to right.
async function rootOf(rows, size, hashes) {
  let row = 0;
  let hash = 0;
  const subtree = (start, end) => {
    if (row === rows.length || rows[row].position >= end) return fromBase64(hashes[hash++]);
    if (end - start === 1) return rows[row].position === start ? rows[row++].leaf : Promise.reject();
    let left = 1;
    while (left * 2 < end - start) left *= 2;
    const halves = [subtree(start, start + left), subtree(start + left, end)];
    return Promise.all(halves).then(([one, other]) => sha256([1], one, other));
  };
  const root = await subtree(0, size);
  return row === rows.length && hash === hashes.length ? hex(root) : null;
}

const LOG_KEY = 1;
const WITNESS_KEY = 4;

// Returns whether the key's signature on the note holds. It returns null if the key did not sign the note, and
// undefined if this browser cannot check that kind of signature.
async function isSignedBy(vkey, kind, note) {
  const [, name, id, encoded] = vkey.match(/^([^+]+)\+([^+]+)\+(.+)$/);
  const key = fromBase64(encoded);
  const text = note.slice(0, note.lastIndexOf("\n\n") + 1);
  const lines = note.slice(text.length + 1).split("\n").map((line) => line.split(" "));
  const signatures = lines.filter((words) => words[1] === name).map((words) => fromBase64(words[2]))
    .filter((bytes) => hex(bytes.slice(0, 4)) === id);
  if (!signatures.length) return null;
  if (key[0] !== kind) return kind === WITNESS_KEY ? undefined : false;
  try {
    const imported = await crypto.subtle.importKey("raw", key.slice(1), "Ed25519", false, ["verify"]);
    for (const signature of signatures) {
      // A cosignature has the time of signing between the key's id and the signature itself.
      const seconds = kind === WITNESS_KEY ? new DataView(signature.buffer).getBigUint64(4) : null;
      const message = seconds === null ? text : `cosignature/v1\ntime ${seconds}\n${text}`;
      const value = signature.slice(seconds === null ? 4 : 12);
      if (!(await crypto.subtle.verify("Ed25519", imported, value, utf8(message)))) return false;
    }
    return true;
  } catch (error) {
    return error.name === "NotSupportedError" ? undefined : false;
  }
}

// Says whether these witnesses make up the trust file's quorum. Without a quorum, any one of them will do.
function hasQuorum(trust, cosigners) {
  if (!trust || trust.quorum === "none") return cosigners.size > 0;
  const met = new Set(cosigners);
  for (const [name, threshold, members] of trust.groups) {
    if (members.filter((member) => met.has(member)).length >= threshold) met.add(name);
  }
  return met.has(trust.quorum);
}

// Returns how well a checkpoint is attested: "signed", "cosigned", "witnessed", "false", or undefined if this
// browser cannot tell.
async function attestationOf(ledger, proof, { trust, witnesses }, found) {
  const origin = proof.checkpoint.split("\n")[0];
  const keys = (trust?.logs ?? [proof.vkey]).filter((vkey) => vkey.startsWith(`${origin}+`));
  const results = await Promise.all(keys.map((vkey) => isSignedBy(vkey, LOG_KEY, proof.checkpoint)));
  if (results.includes(undefined)) {
    found.lacksEd25519 = true;
    return undefined;
  }
  if (results.includes(false) || !results.includes(true)) {
    const isForeign = trust?.logs && !results.includes(false);
    found.fail(isForeign
      ? `${ledger.name} is not signed by a key in the trust file.`
      : `The signature on a checkpoint of ${ledger.name} is false.`);
    return "false";
  }
  const cosigners = new Set();
  for (const vkey of witnesses) {
    const isCosigned = await isSignedBy(vkey, WITNESS_KEY, proof.checkpoint);
    if (isCosigned === false) found.fail(`A witness's signature on ${ledger.name} is false.`);
    if (isCosigned) cosigners.add(vkey);
  }
  if (hasQuorum(trust, cosigners)) return "witnessed";
  return proof.checkpoint.split("\n— ").length > 2 ? "cosigned" : "signed";
}

async function checkLedger(ledger, model, found) {
  await Promise.all(ledger.rows.map(async (row) => {
    row.leaf = sha256([0], utf8(row.text));
    if (row.envelope === null) return;
    if (row.fields.artefact?.digest === `sha256:raw-bytes:v1:${hex(await sha256(utf8(row.envelope)))}`) return;
    row.fault = "its content has been changed";
    found.fail(`The content of row ${number(row.position + 1)} of ${ledger.name} has been changed.`, row);
  }));
  if (!ledger.rows.length || !ledger.rows.every((row, at) => row.position > (ledger.rows[at - 1]?.position ?? -1))) {
    found.fail(`The rows of ${ledger.name} are not in order, each once.`);
  }
  for (const proof of ledger.proofs) {
    const [origin, size, root] = proof.checkpoint.split("\n");
    const rows = ledger.rows.filter((row) => row.position >= (proof.first ?? 0) && row.position < Number(size));
    const [, store, namespace, generation] = origin.split("/");
    const isOwn = ledger.name === (generation === "1" ? namespace : `${namespace}@${generation}`);
    const computed = await rootOf(rows, Number(size), proof.hashes).catch(() => null);
    if (!isOwn || computed !== hex(fromBase64(root))) {
      found.fail(`The rows of ${ledger.name} are not the ones in its checkpoint.`);
      for (const row of rows) row.fault ??= "it, or a row beside it, is not the one that was signed";
      continue;
    }
    found.stores.add(store);
    // A seal is not signed. Only its day file, which is in the pack and not in this page, can vouch for it.
    if (proof.seal) continue;
    const attestation = await attestationOf(ledger, proof, model, found);
    for (const row of rows) {
      if (attestation === "false") row.fault ??= "its signature does not hold";
      else if (attestation && row.attestation !== "witnessed") row.attestation = attestation;
    }
  }
}

// `*` is the only wildcard. Taking each piece at its first place is enough, and needs no backtracking.
function matchesPattern(pattern, text) {
  const [first, ...rest] = pattern.split("*");
  if (!rest.length) return pattern === text;
  const last = rest.pop();
  let at = first.length;
  for (const piece of rest) {
    at = text.indexOf(piece, at);
    if (at < 0) return false;
    at += piece.length;
  }
  return text.startsWith(first) && text.endsWith(last) && at <= text.length - last.length;
}

function checkSubject({ filters, rows }, found) {
  const wanted = [filters.subject ?? []].flat();
  // An envelope holds the pseudonym where a subject's id was not kept.
  const pseudonyms = new Set(rows.flatMap((row) => subjectsOf(row.fields)));
  const isWanted = (name) => pseudonyms.has(name) || wanted.some((pattern) => matchesPattern(pattern, name));
  const isOfOthers = (names) => names.length > 0 && !names.some(isWanted);
  if (wanted.length && rows.some((row) => isOfOthers(subjectsOf(contentOf(row))))) {
    found.fail(`These calls do not concern ${wanted.join(" or ")}.`);
  }
}

// Only a call that another call names may be kept off the list, so that the list hides nothing else.
function checkLinkedCalls({ calls, linked = [], linkedCalls }, found) {
  const named = new Set([...calls, ...linkedCalls].flatMap(({ record }) =>
    [record.resumes, record.values_from].map((id) => `${record.namespace} ${id}`)));
  if (!linked.every((key) => named.has(key))) found.fail("A call has been kept off this page's list.");
}

function noteBreaks({ breaks, rows }, found) {
  for (const text of breaks) {
    const [, ledger, line] = text.match(/^(\S+): .*?line (\d+) has been altered/) ?? [];
    const row = rows.find((each) => each.ledger === ledger && each.position + 1 === Number(line));
    if (row) row.fault = "its content was changed in the store, and is left out";
    found.fail(`The store was broken: ${text}.`, row);
  }
}

async function check(model, source) {
  const failures = new Map(); // This maps each failure's text to its row, if it has one.
  const found = { failures, fail: (text, row) => failures.set(text, row), lacksEd25519: false, stores: new Set() };
  noteBreaks(model, found);
  if (new Set(model.ledgers.map((ledger) => ledger.name)).size < model.ledgers.length) {
    found.fail("A ledger is in this page twice.");
  }
  for (const ledger of model.ledgers) await checkLedger(ledger, model, found);
  checkSubject(model, found);
  checkLinkedCalls(model, found);
  if (hex(await sha256(utf8(source.textContent))) !== source.dataset.sha256) {
    found.fail("This page's data is not what it was made with.");
  }
  return found;
}
