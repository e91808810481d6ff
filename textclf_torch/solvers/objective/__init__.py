"""The objective that every optimizer minimises: a weighted mean loss plus a penalty."""
