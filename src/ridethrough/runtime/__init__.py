"""The engine's ports for threads and for asyncio, and what the whole process shares."""
