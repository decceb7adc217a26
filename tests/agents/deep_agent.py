"""LangChain's Deep Agents, on the chat server whose address is given. It runs in an environment of its own."""

import asyncio
import sys

import acp
from deepagents import create_deep_agent
from deepagents.backends import FilesystemBackend
from deepagents_acp.server import AgentServerACP
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import MemorySaver


def build(context):
    return create_deep_agent(
        ChatOpenAI(model="served", base_url=sys.argv[1], api_key="none", max_retries=0),
        backend=FilesystemBackend(root_dir=context.cwd, virtual_mode=True),
        checkpointer=MemorySaver(),
        interrupt_on={"write_file": True},
    )


asyncio.run(acp.run_agent(AgentServerACP(agent=build)))
