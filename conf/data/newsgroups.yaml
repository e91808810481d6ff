name: newsgroups
