"""A coding agent in a few lines, with no SDK. Its first prompt says what it does."""

import json
import os
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, /, **fields):
    send(method="session/update", params={"sessionId": "s", "update": {"sessionUpdate": kind, **fields}})


def say(text):
    update("agent_message_chunk", content={"type": "text", "text": text})


def play(steps):
    """Each step is an update, a request for permission with these options, or more fields for the response."""
    more = {}
    for step in steps:
        if "sessionUpdate" in step:
            update(step["sessionUpdate"], **step)
        elif "options" in step:
            options = [{"optionId": kind, "name": kind, "kind": kind} for kind in step["options"]]
            params = {"sessionId": "s", "toolCall": {"toolCallId": "1", **step["call"]}, "options": options}
            send(id="ask", method="session/request_permission", params=params)
            say(json.loads(input())["result"]["outcome"].get("optionId", "cancelled"))
        else:
            more |= step
    return more


def edit():
    say("I will edit it.")
    call = {"toolCallId": "1", "title": "Write made.txt", "kind": "edit", "rawInput": {"path": "made.txt"}}
    update("tool_call", **call)
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_always", "allow_once", "reject_once")]
    params = {"sessionId": "s", "toolCall": {"toolCallId": "1"}, "options": options}
    send(id="ask", method="session/request_permission", params=params)
    choice = json.loads(input())["result"]["outcome"]["optionId"]
    if choice == "allow_once":
        with open("made.txt", "w") as file:
            file.write(f"keys: {'OPENAI_API_KEY' in os.environ}\n")
    update("tool_call_update", toolCallId="1", status="completed")
    say(choice)


def is_granted(call):
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
    params = {"sessionId": "s", "toolCall": {"toolCallId": "1", **call}, "options": options}
    send(id="ask", method="session/request_permission", params=params)
    return "allow_once" in input()


def spend(steps):
    """Each step is a dollar and a thousand tokens, and waits for the client."""
    for step in range(1, steps + 1):
        tokens = {"inputTokens": 900 * step, "outputTokens": 100 * step, "totalTokens": 1000 * step}
        update("usage_update", used=1, size=1, cost={"amount": step, "currency": "USD"}, cumulativeUsage=tokens)
        is_granted({"kind": "think"})
    say("spent")


# With arguments, it has these ways to sign in, takes this one, and refuses this request until then.
ways, right_way, guarded = sys.argv[1:] or ("[]", "", "")
prompts, tried = [], []
while line := sys.stdin.readline():
    message = json.loads(line)
    result = {"protocolVersion": 1, "sessionId": "s"}
    if message["method"] == "initialize":
        result["authMethods"], offered = json.loads(ways), message["params"]["clientCapabilities"]["session"]
    elif message["method"] == "authenticate":
        tried.append(message["params"]["methodId"])
    if message["method"] in (guarded, "authenticate") and right_way not in tried:
        send(id=message["id"], error={"code": -32000, "message": "Authentication required", "data": {"tried": tried}})
        continue
    if message["method"] == "session/prompt":
        prompts.append(message["params"]["prompt"][0]["text"])
        task, result = prompts[0].split()[0], {"stopReason": "end_turn"}
        update("usage_update", used=1, size=1, cost={"amount": 0.25 * len(prompts), "currency": "USD"})
        if task == "edit":
            edit()
        elif task == "steer":
            edit() if len(prompts) == 1 else say(prompts[-1])
        elif task == "count":
            say(json.dumps({"turns": len(prompts)}) if len(prompts) > 1 and "turns" in prompts[0] else "no JSON")
        elif task == "spend":
            spend(int(prompts[0].split()[1]))
        elif task == "ask":
            say(json.dumps([is_granted(call) for call in json.loads(prompts[0].partition(" ")[2])]))
        elif task == "spell":
            for letter in f"It is {os.environ['API_KEY']}, or sk":
                update("agent_thought_chunk", content={"type": "text", "text": letter})
                say(letter)
        elif task == "proxy":
            update("tool_call", toolCallId="1", title="curl", rawInput={"proxy": os.environ["https_proxy"]})
            say(f"{os.environ['https_proxy']} {os.environ['NODE_EXTRA_CA_CERTS']}")
        elif task == "play":
            steps = json.loads(prompts[0].splitlines()[0].partition(" ")[2])
            result |= play([step for step in steps if "tokenUsage" in offered or "token_usage" not in step.values()])
        elif task == "tried":
            say(" ".join(["tried", *tried]))
        elif task == "expire":
            say("I have begun.")
            send(id=message["id"], error={"code": -32000, "message": f"Authentication required {len(prompts)}"})
            continue
        elif task == "hang":
            say(str(os.getpid()))
            continue
        elif task == "crash":
            sys.exit("out of memory")
        else:
            say("half an answer")
            result = {"stopReason": task}
    if "id" in message:
        send(id=message["id"], result=result)
