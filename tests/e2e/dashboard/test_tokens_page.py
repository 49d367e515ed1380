from playwright.sync_api import expect


def test_a_new_secret_outlasts_the_revocation_of_another_token(page, service):
    service.http.post("/tokens", json={"name": "outgoing", "scopes": ["read"]})
    page.goto("/dashboard/tokens")
    page.get_by_label("Name").fill("incoming")
    page.get_by_label("Project").fill("vision")
    page.get_by_role("button", name="Make token").click()
    expect(page.get_by_role("row", name="incoming")).to_contain_text("build in vision")
    expect(page.get_by_role("row", name="vision 0 Bytes")).to_contain_text("20.0 GiB")
    secret = page.locator("#secret").text_content()

    for name in ("outgoing", "incoming"):
        assert service.client(secret).get("/projects").json()["items"][0]["name"] == "vision"
        page.get_by_role("row", name=name).get_by_role("button", name="Revoke").click()
        page.get_by_role("dialog").get_by_role("button", name="Revoke").click()
        expect(page.get_by_role("row", name=name)).to_contain_text("revoked")
        expect(page.locator("#secret")).to_have_text(secret)
        expect(page.locator("#secret")).to_be_visible()

    page.get_by_role("link", name="Audit log").click()
    expect(page.get_by_role("heading", name="Audit log")).to_be_visible()
    expect(page.get_by_label("Changes")).to_contain_text("OPFORGE_ADMIN_TOKEN revoked the token outgoing")
