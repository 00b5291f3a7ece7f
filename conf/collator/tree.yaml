# A trie: a prefix that sequences of a pack have in common is computed once.
name: tree
