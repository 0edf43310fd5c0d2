"""What carries a burst's calls: their queue, their stream, their deadlines and their pace."""
