# Writes the rules files in FOLDER to OUTPUT as C strings.
file(GLOB files RELATIVE ${FOLDER} ${FOLDER}/*.json)
set(code "#include \"reshard/family/catalog.h\"\n\nconst struct EmbeddedRules embedded_rules[] = {\n")
foreach(name ${files})
  file(READ ${FOLDER}/${name} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" text ${hex})
  string(APPEND code "    {\"${name}\", \"${text}\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${code}    {0},\n};\n")
