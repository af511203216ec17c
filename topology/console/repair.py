"""The repair form: edit, preview the diff, confirm. It keeps the submitted text until the repair is applied."""

from asyncio import to_thread
from hashlib import sha256
from typing import Any

from aiohttp import web
from confluent_kafka import KafkaException

from topology.client import commands, jobs, plans
from topology.client.lookup import LookupResult, lookup_record
from topology.client.repair import build_proposal
from topology.client.repair_editor import RepairEditor
from topology.console.actions import send_command, wait_for_reply
from topology.console.dead_letters import find_record
from topology.console.forms import Fields, build_command, read_form
from topology.console.render import ACCESS_KEY, IDENTITY_KEY, STATE_KEY, build_url, render_page
from topology.errors import UserError

_SAVE_TIMEOUT_SECONDS = 10.0

type _PageContext = dict[str, Any]


async def edit_record(request: web.Request) -> web.Response:
    if request.app[ACCESS_KEY].read_only:
        raise web.HTTPForbidden(text="This console is read-only. Repair with `dlq repair`, or through another console.")
    form = await read_form(request)
    context: _PageContext = {
        "record_id": request.match_info["id"],
        "id": commands.generate_command_id("repair"),
        "text": form.get("text"),
        "version": form.get("version"),
        "why": form.get("why", ""),
        **dict.fromkeys(("envelope", "editor", "diff", "error_message")),
    }
    if "text" not in form:
        if not isinstance(lookup := await find_record(request), LookupResult):
            return lookup
        editor = await _open_editor(request, lookup, context)
        return await render_page(request, "repair", **context | {"text": editor.text})
    try:
        await _submit_text(request, form, context)
        return await render_page(request, "repair", **context)
    except commands.NoReplyError as error:  # with the same id, saving again acts once
        status_code, context = 202, context | {"id": form["id"], "error_message": f"{error} Your text is kept below."}
    except UserError as error:
        status_code, context = 400, context | {"diff": None, "error_message": str(error)}
    except KafkaException as error:
        status_code, context = (
            503,
            context | {"diff": None, "error_message": request.app[STATE_KEY].format_kafka_error(error)},
        )
    return await render_page(request, "repair", status_code, **context)


def _digest_text(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()


async def _open_editor(request: web.Request, lookup: LookupResult, context: _PageContext) -> RepairEditor:
    session, record_id = request.app[STATE_KEY].session, lookup.entry.stored.id
    editor = await to_thread(RepairEditor, session, lookup.topic, record_id, edits_full_record="whole" in request.query)
    # Hash the masked text: a digest of the real payload would let a viewer brute-force a redacted value.
    context |= {"envelope": lookup.entry.redacted, "editor": editor, "version": _digest_text(editor.text)}
    return editor


async def _submit_text(request: web.Request, form: Fields, context: _PageContext) -> None:
    """Adds the diff to `context`. Saves the text only if it is the one whose diff was shown."""
    session, text_digest = request.app[STATE_KEY].session, _digest_text(form["text"])
    lookup = await to_thread(lookup_record, session, context["record_id"])
    if is_confirmed := form.get("agreed") == text_digest:
        await to_thread(session.refresh)  # after `find`: if that saw this form's own repair, this sees its job
        if existing_job := plans.get_accepted_job(session, form.get("id")):
            await _wait_for_repair(request, commands.CommandHandle(existing_job.id, existing_job.offset))
    editor = await _open_editor(request, lookup, context)
    if form.get("version", context["version"]) != context["version"]:
        raise UserError(
            "The repair was not saved: another repair changed this dead letter after you opened it. "
            "Your text is kept below. Show the diff to compare it with the current payload."
        )
    edit = await to_thread(editor.apply_edit, form["text"])
    base_command = build_command(form, ("id", "why"), command="repair", topic=lookup.topic, by=request[IDENTITY_KEY])
    proposal = await to_thread(build_proposal, session, base_command, [edit.change])
    if not proposal.commands:
        raise UserError("Nothing is changed yet. Edit the text first.")
    context |= {
        "diff": await to_thread(edit.masked_change.format_diff),
        "text_digest": text_digest,
        "invalid_json_count": proposal.invalid_json_count,
    }
    if is_confirmed:
        await _wait_for_repair(request, await send_command(request, proposal.commands[0]))


async def _wait_for_repair(request: web.Request, handle: commands.CommandHandle) -> None:
    """Redirects to the job's page if the repair was applied. Else raises UserError."""
    if (job := await wait_for_reply(request, handle, commands.is_finished, _SAVE_TIMEOUT_SECONDS)) is None:
        raise commands.NoReplyError(
            f"Kafka has the repair `{handle.id}`, but its outcome is unknown: no worker has finished it yet. "
            f"Reload this page to check, or run `dlq jobs {handle.id}`."
        )
    if not (jobs.is_successful(job) and job.succeeded):
        cause = f"Left out: {shortfall}." if (shortfall := jobs.describe_shortfall(job)) else job.message
        raise UserError(f"The repair was not saved. {cause or f'It was {job.state}.'} Your text is kept below.")
    raise web.HTTPSeeOther(build_url("jobs", job.id))
