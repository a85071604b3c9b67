"""Settling what waits for a person. No slip may have an effect."""

import asyncio
import re
from pathlib import Path

import pytest
from playwright.async_api import expect
from serve.browser import button, card, click, say, texts, visit
from serve.page.shop import app, delivering
from serve.rig import TOKEN, effects

import perdure
from perdure import Harness
from perdure.serve import create_app


async def centre(locator):
    await expect(locator).to_be_enabled()
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def test_no_button_takes_the_place_of_one_that_was_decided_here_or_elsewhere(page, api, tmp_path):
    ada, *_ = (await api.ask("three"))["approvals"]
    await page.set_viewport_size({"width": 1280, "height": 900})
    await visit(page, api)
    places = [await centre(button(card(page, name), "Approve")) for name in ("ada", "bob", "zoe")]
    await api.do(f"tasks/{ada['task_id']}/deny")
    await expect(card(page, "ada")).to_contain_text("settled elsewhere")
    await page.mouse.click(*places[0])
    await page.mouse.dblclick(*places[1])
    await expect(card(page, "bob").locator(".stamp")).to_have_text("Approved")
    await page.mouse.click(*places[1])
    await page.keyboard.press("Enter")
    assert await centre(button(card(page, "zoe"), "Approve")) == places[2]

    await card(page, "zoe").get_by_label("Reason, if you deny it").fill("Not her")
    await expect(button(card(page, "zoe"), "Approve")).to_be_disabled()
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await expect(texts(page).last).to_contain_text("a person denied the call: Not her")
    assert effects(tmp_path) == ["mail to bob"]


async def test_a_button_that_has_just_appeared_takes_no_click_and_a_double_click_acts_once(page, api, tmp_path):
    await api.ask("hello")
    await visit(page, api)
    # The click comes in the very frame in which the button does.
    await page.evaluate("""() => new MutationObserver((_, observer) => {
        const approve = document.querySelector(".approval .primary");
        if (approve) observer.disconnect();
        approve?.dispatchEvent(new MouseEvent("click", { bubbles: true, cancelable: true, detail: 1 }));
    }).observe(document.body, { childList: true, subtree: true })""")
    await say(page, "mail")
    await expect(button(page, "Approve")).to_be_enabled()
    await page.mouse.dblclick(*await centre(button(page, "Abort")))
    await expect(page.locator(".stopped .badge")).to_have_text("aborted")
    assert (effects(tmp_path), len(await api.read("conversations"))) == ([], 1)

    await page.mouse.dblclick(*await centre(button(page, "Fork")), delay=60)
    await expect(page.get_by_role("heading", level=1)).to_have_text("Fork of main")
    await expect(button(page, "Fork")).to_be_enabled()
    assert len(await api.read("conversations")) == 2


async def test_one_list_counts_all_that_waits_says_who_asks_and_settles_each_kind(page, api, harness, tmp_path):
    await api.ask("delegate", "office")
    await api.ask("question", "quiz")
    await api.ask("wire", "bank")
    signalled = await api.send_message("signal", "lottery")
    await visit(page, api, "waiting")
    await expect(page.locator("#count")).to_have_text("4")
    await expect(card(page, "send_email")).to_contain_text("Subagent clerk, through clerk, in office")

    question = card(page, "Which?")
    await click(button(question, "Answer"))
    await expect(question.get_by_role("alert")).to_have_text("Choose or type an answer first.")
    await question.get_by_role("radio", name="blue").check()
    await click(button(question, "Answer"))

    signal = card(page, "waits for a signal")
    await signal.get_by_role("textbox").fill("seven")
    await page.keyboard.press("Enter")
    await expect(signal.get_by_role("alert")).to_contain_text("doesn't fit")
    await signal.get_by_role("textbox").fill("7")
    await page.keyboard.press("Enter")
    assert (await api.result(signalled))["text"] == "Result: 7"

    await click(button(card(page, "may already have happened"), "Run it again"))
    mail = card(page, "send_email")
    await click(button(mail, "Edit arguments"))
    await mail.get_by_label("others").fill('{"body": 5}')
    await click(button(mail, "Approve as edited"))
    await expect(mail.get_by_role("alert")).to_contain_text("those arguments are invalid")
    await mail.get_by_label("others").fill("")
    await mail.get_by_role("textbox", name="to", exact=True).fill("grace")
    await mail.get_by_role("combobox").select_option("Any arguments, everywhere")
    await click(button(mail, "Approve as edited"))
    await expect(page.locator("#count")).to_be_hidden()
    assert (await api.ask("mail", "office"))["text"] == "Result: Sent to ada."
    assert effects(tmp_path) == ["wired 40", "wired 40", "mail to grace", "mail to ada"]
    assert (await api.read("conversations/quiz/messages"))[-1]["text"] == "Result: blue"

    await click(button(page, "Revoke"))
    await expect(button(page, "Revoked")).to_be_disabled()
    assert await api.read("approvals/remembered") == []


async def test_verdicts_deliveries_and_held_work_are_settled(page, serve, tmp_path):
    original, backup = tmp_path / "original.db", tmp_path / "backup.db"
    async with Harness.open(original, delivering, grace=0):
        control = perdure.connect(original)
        await control.wait(await control.send("phone", "hello"))
        for name in ("first", "second"):
            await control.send(name, "hold")
        while effects(tmp_path) != ["paid"] * 2 or len((await control.status()).conversations) != 3:
            await asyncio.sleep(0.01)
    await visit(page, await serve(create_app(original, token=TOKEN)), "waiting")
    await expect(page.locator("#notice")).to_contain_text("No application is running")
    async with Harness.open(original, delivering, grace=0):
        await expect(page.locator("#count")).to_have_text("3")
        await expect(page.locator("#notice")).to_be_hidden()
        async with page.expect_request("**/resolve") as sent:
            await click(button(card(page, "in first"), "It happened"))
        assert (await sent.value).post_data_json["matter_id"]
        await card(page, "in second").get_by_role("textbox").fill("Receipt 17")
        await page.keyboard.press("Tab")
        await page.keyboard.press("Enter")
        Path("line is up").touch()
        await click(button(card(page, "The line is down."), "Try again"))
        await expect(page.locator("#count")).to_be_hidden()
        await click(page.get_by_role("navigation").get_by_role("link", name="first"))
        confirmed = "Tool pay_or_ask was interrupted, and a person confirmed that it happened."
        await expect(texts(page).last).to_contain_text(confirmed)
        await click(page.get_by_role("navigation").get_by_role("link", name="second"))
        await expect(texts(page).last).to_have_text("Result: Receipt 17")
        await expect(page.locator(".verdict")).to_have_text(confirmed)
        assert effects(tmp_path) == ["paid", "paid", "told You said: hello"]

    async with Harness.open(original, app, grace=0):
        await control.wait(await control.send("third", "mail"))
        await control.backup(backup)
    async with Harness.open(backup, app, grace=0):
        await visit(page, await serve(create_app(backup, token=TOKEN)), "waiting")
        await expect(card(page, "send_email is held")).to_be_visible()
        await click(button(page, "Release all held work"))
        await page.get_by_role("checkbox").check()
        await click(button(page, "Release all held work"))
        await expect(card(page, "send_email needs your approval")).to_be_visible()


@pytest.mark.parametrize(("status", "said"), [(504, "Not confirmed"), (429, "Not sent")])
async def test_a_message_that_may_be_stored_is_not_said_to_be_unsent(page, api, status, said):
    await visit(page, api)
    await page.route("**/messages", lambda route: route.fulfill(status=status, json={"error": "Too slow."}))
    await say(page, "hello")
    await expect(page.locator(".queued")).to_contain_text(re.compile(f"{said}.*Too slow"))
    # That a later try is refused says nothing of the first.
    await page.route("**/messages", lambda route: route.fulfill(status=429, json={"error": "Too many."}))
    await click(button(page, "Send again"))
    await expect(page.locator(".queued")).to_contain_text(re.compile(f"{said}.*Too many"))
