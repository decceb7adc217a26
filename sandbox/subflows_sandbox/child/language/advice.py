"""What to tell a model that reached for something that scripts lack."""

from subflows_sandbox.shared.modules import MODULES

SHAPE = "Define `async def main(ctx, input):` and return the result from it."
WAIT = "`await` is a keyword. Write `await ctx.wait(handles)` for several jobs, or `await handle` for one."
FILES = 'Scripts have no files. Use the session\'s file tools: ctx.tool(name, "read_file", {"path": path}).'
SCHEMAS = 'Describe structured output with a JSON Schema: ctx.agent(name, prompt, {"type": "object", ...}).'

_EVAL = "Scripts can't run text as code. Parse data with json.loads()."
_SCOPES = "Keep the values in a dict of your own, or use an f-string."
_EXIT = "End the script with `return`, or raise an exception to fail it."

BUILTINS = {
    "open": FILES,
    **dict.fromkeys(("eval", "exec", "compile"), _EVAL),
    **dict.fromkeys(("globals", "locals"), _SCOPES),
    **dict.fromkeys(("exit", "quit"), _EXIT),
    **dict.fromkeys(("breakpoint", "help"), "Use print() to look at a value."),
}

_INSTEAD = {
    "os pathlib io glob shutil tempfile posixpath": FILES + " Settings come in through `input`.",
    "sys argparse": "Arguments come in through `input`. " + _EXIT,
    "subprocess": "Scripts can't start processes. Use ctx.tool, if the session has a tool for it.",
    "socket ssl http urllib requests httpx aiohttp": "Scripts have no network. Use ctx.tool, if one fits.",
    "threading multiprocessing concurrent anyio trio": "Jobs run at once anyway. Collect them with ctx.wait().",
    "pydantic jsonschema": SCHEMAS,
    "openai anthropic litellm": "Call a model with `await ctx.agent(name, prompt)`.",
    "time": "Wait with `await asyncio.sleep(seconds)`; read the clock with datetime.datetime.now().",
    "random uuid secrets": "Choose by position and name jobs with a counter, so that a run can be repeated.",
    "logging traceback warnings": "Use print() or ctx.log(), and repr(error) for an exception.",
    "abc": "Use a plain base class whose methods raise NotImplementedError.",
    "contextlib": "Use try/except/finally, or a class with __enter__ and __exit__.",
    "ast pickle yaml": "Parse data with json.loads() or ast.literal_eval().",
}


def for_module(name: str) -> str:
    return f"{_instead_of(name)}Scripts can import: asyncio, {', '.join(MODULES)}."


def _instead_of(module: str) -> str:
    top = module.partition(".")[0]
    return next((f"{hint} " for names, hint in _INSTEAD.items() if top in names.split()), "")


def for_member(module: str, name: str) -> str:
    if name == "get_type_hints":
        return "Read `__annotations__`, or use dataclasses.fields()."
    instead = _instead_of(module) or "Check the spelling, or do without it. "
    return f"{instead}Scripts get only the safe, public part of {module!r}."


def for_syntax(message: str, line: str) -> str:
    if ".await" in line or ":await" in line:
        return WAIT
    if "async function" in message or "asynchronous" in message:
        return "Declare the enclosing function with `async def`, and await its calls. A lambda can't await."
    if line.lstrip().startswith(("```", "~~~")):
        return "Send one block of Python, with at most one code fence around it."
    if "unterminated" in message:
        return 'Close the string. For text of several lines, use """triple quotes""" or \\n.'
    if "f-string" in message:
        return "Compute the value in a variable first, and write literal braces as {{ and }}."
    if "indent" in message:
        return "Indent each block by four spaces, without tabs."
    if "too many" in message:
        return "Split deep nesting into variables and functions."
    return "Fix the syntax at that place. A script is plain Python."
