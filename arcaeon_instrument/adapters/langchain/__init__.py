"""LangChain and LangGraph, through callbacks."""
