// Shows one call in full, in a dialog.

const ATTESTATION_WORDS = {
  witnessed: "signed, and cosigned by a witness",
  cosigned: "signed; its cosignature was not checked",
  signed: "signed, not witnessed",
};

const openerOf = (call) => element("button.link", { type: "button", onclick: () => showDetails(call) }, cut(call.tool, 80));
const isAltered = (call) => call.rows.some((row) => row.isAltered);

function decisionText({ verdict, approver }) {
  return approver ? `${verdict} by ${spelled(approver)}` : verdict;
}

// Returns the caveats without which the call's outcome would mislead.
function remarksOn(call) {
  return [
    isAltered(call) && "content changed",
    call.decision ? decisionText(call.decision) : call.end.reason?.replace("_", " "),
    call.decision?.arguments !== undefined && `to ${cut(spelled(call.decision.arguments), 80)}`,
    call.status !== "denied" && call.policy?.verdict === "denied" && "against the policy",
    call.data.ran_with !== undefined && "ran with other arguments",
    call.isErased && "content erased",
    call.isWithheld && "content absent",
  ].filter(Boolean).join(", ");
}

function showDetails(call) {
  const { start, data, policy, decision } = call;
  const facts = {
    Started: `${moment(call.at)} UTC`,
    Duration: duration(call.lasted),
    Subject: call.subject,
    Principal: start.authority?.principal,
    Permissions: start.authority?.capability_version,
    Policy: policy && `${policy.verdict}${policy.rule ? `, by the rule ${policy.rule}` : ""}`,
    Remarks: remarksOn(call),
    Model: start.model,
    Conversation: data.conversation,
    "Seen through": start.via,
    Call: call.id,
    Run: call.run,
    Resumes: start.resumes,
    Record: call.rows.map((row) => `${row.ledger} row ${number(row.position + 1)}: ${ATTESTATION_WORDS[row.attestation] ?? "not signed"}`).join("; "),
  };
  const values = {
    Proposed: decision?.arguments === undefined ? undefined : decision.proposed,
    "Edited to": decision?.arguments,
    Arguments: data.arguments,
    "Ran with": data.ran_with,
    Result: data.result,
    Error: data.error,
    "The model was told": data.output,
    "The answer": decision?.response,
    Attachments: data.attachments,
  };
  byId("details").replaceChildren(
    element("form", { method: "dialog" }, element("button", null, "Close")),
    element("h2", { id: "details-title" }, call.tool, " ", badge(call.status)),
    element("dl", null, Object.entries(facts).filter(([, text]) => text)
      .flatMap(([label, text]) => [element("dt", null, label), element("dd", null, spelled(text))])),
    ...Object.entries(values).filter(([, value]) => value !== undefined)
      .flatMap(([label, value]) => [element("h3", null, label), element("pre", { tabIndex: 0 }, spelled(value, 2))]),
  );
  byId("details").showModal();
}
