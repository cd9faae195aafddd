# Copies the last file, a version script, with a pattern in place of @public@ for each name that the headers before it
# declare. It relies on clang-format's layout, and on types alone beginning with a capital.
function add(pattern) {
  if (!seen[pattern]++) patterns = patterns "      " pattern ";\n"
}

function add_name(name) {
  add(scope[depth] name)
  add(scope[depth] name "[!A-Za-z_0-9]*")
}

# A nested type is not taken along, since many are the hidden state of their class.
function add_class(outer, line) {
  sub(/^ *(class|struct) (alignas\([^)]*\) )?/, "", line)
  sub(/[^A-Za-z0-9].*/, "", line)
  add(outer line "::[!A-Z]*")
  add(outer line "::" line "[!A-Za-z0-9]*")
  add("typeinfo?*for?" outer line)
  add("vtable?for?" outer line)
  return outer line "::"
}

FNR == 1 && depth != 0 {
  print "cannot follow the namespaces of the header before " FILENAME >"/dev/stderr"
  exit 1
}

FILENAME ~ /\.map$/ {
  sub(/@release@/, release)
  printf "%s", $0 ~ /^ *@public@/ ? patterns : $0 "\n"
  next
}

# A short namespace gets no closing comment.
/^\} +\/\/ namespace/ || (/^\}$/ && last_opened ~ /^namespace/) { --depth }
{ gsub(/\[\[[^]]*\]\] ?| *\/\/.*/, "") }
/\{$/ { last_opened = $0 }
/^(inline )?namespace .*\{$/ {
  scope[depth + 1] = scope[depth + 0] $(NF - 1) "::"
  ++depth
}

/^(class|struct) [^;]*(\{|$)/ { class = add_class(scope[depth], $0) }
/^  (class|struct) [^;]*(\{|$)/ { add_class(class, $0) }

# Functions and variables.
/^[A-Za-z]/ && match(" " $0, /[ *&][a-z][a-z_0-9]*\(/) { add_name(substr($0, RSTART, RLENGTH - 2)) }
/^(extern|inline) / && match($0, / [a-z][A-Za-z_0-9]*[;{]/) { add_name(substr($0, RSTART + 1, RLENGTH - 2)) }
/^inline / && match($0, / [a-z][A-Za-z_0-9]* =/) { add_name(substr($0, RSTART + 1, RLENGTH - 3)) }
