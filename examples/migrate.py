"""Change every module of a git repository, each in a worktree of its own, and apply what passes tests and review.

    cd your-project
    subflows run path/to/migrate.py "Use pathlib in place of os.path" --write --command "tests=python -m pytest -q" \\
        --model anthropic/claude-sonnet-5-5

For Node, give `--command "tests=npm test"`. The tests run confined. It changes your files, and commits nothing.
"""

import subflows

NOT_MODULES = ("test", "__init__", ".spec.", ".config.", ".d.ts")
VERDICT = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved", "reason"],
}


async def edit(ctx, task):
    """Runs in a worktree, so neither its edits nor its tests meet those of another module."""
    prompt = f"{task['goal']}\nChange only {task['module']}. If it needs no change, say so."
    (await ctx.agent("edit", prompt, tools=["read_file", "search_files", "edit_file"])).unwrap()
    return (await ctx.tool("tests", "tests")).unwrap()


async def propose(ctx, task):
    """Gives a patch, or the reason why there is none."""
    work = await ctx.workflow("work", edit, task, worktree=True)
    tests = work.unwrap()
    if not work.diff:
        return {"outcome": "unchanged"}
    if tests["exit_code"]:
        return {"outcome": "tests failed", "why": tests["output"][-500:]}
    prompt = f"Does this patch do just this, and do it right?\n{task['goal']}\n\n{work.diff}"
    verdict = (await ctx.agent("review", prompt, VERDICT)).unwrap()
    if not verdict["approved"]:
        return {"outcome": "rejected", "why": verdict["reason"]}
    return {"diff": work.diff}


async def main(ctx: subflows.Context, goal: str):
    paths = (await ctx.tool("modules", "list_files", {"glob": "*.{py,js,jsx,mjs,cjs,ts,tsx}"})).unwrap()
    tasks = [{"goal": goal, "module": path} for path in paths if not any(word in path for word in NOT_MODULES)]
    proposals = ctx.map("module", propose, tasks, key=lambda task: task["module"], window=8, ordered=True)
    # All start from the same files, and are applied in one order. So the outcome doesn't depend on which ends first.
    results = {task["module"]: result async for task, result in proposals}

    report = {}
    for module, result in results.items():
        if not result.ok:
            report[module] = {"outcome": "failed", "why": result.error}
        elif "diff" not in result.output:
            report[module] = result.output
        else:
            applied = await ctx.apply(f"apply/{module}", result.output["diff"])
            report[module] = {"outcome": "applied"} if applied.ok else {"outcome": "conflict", "why": applied.error}
    tests = (await ctx.tool("tests", "tests")).unwrap()
    return {"modules": report, "tests_pass": tests["exit_code"] == 0}
