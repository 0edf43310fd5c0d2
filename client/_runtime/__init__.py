"""What lets one client serve blocking and asyncio callers, and the ways in which it waits."""
