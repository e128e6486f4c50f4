# ggml is loaded at run time, but its headers and its version are needed now. YOKE_GGML names its prefix, or is OFF.
# Otherwise the one that `make ggml` fetched comes before the system's.
set(YOKE_GGML "" CACHE STRING "The folder that ggml is installed in, or OFF")
set(ggml_oldest 0.12)
if(NOT YOKE_GGML STREQUAL OFF)
  set(prefixes ${YOKE_GGML} ${PROJECT_SOURCE_DIR}/.ggml)
  find_library(YOKE_GGML_LIBRARY ggml HINTS ${prefixes} PATH_SUFFIXES lib lib/${CMAKE_LIBRARY_ARCHITECTURE}
               NO_CMAKE_FIND_ROOT_PATH)
  find_path(YOKE_GGML_HEADERS ggml-backend.h HINTS ${prefixes} PATH_SUFFIXES include NO_CMAKE_FIND_ROOT_PATH)
endif()
if(YOKE_GGML_LIBRARY AND YOKE_GGML_HEADERS)
  # The headers have no version, but the library's file has: libggml.so.0.12.0, or libggml.0.12.0.dylib.
  file(REAL_PATH ${YOKE_GGML_LIBRARY} ggml_file)
  get_filename_component(ggml_file ${ggml_file} NAME)
  if(ggml_file MATCHES "\\.(([0-9]+)\\.([0-9]+))\\.[0-9]+" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL ggml_oldest)
    set(ggml_version YOKE_GGML_MAJOR=${CMAKE_MATCH_2} YOKE_GGML_MINOR=${CMAKE_MATCH_3})
    set(ggml_name ${CMAKE_SHARED_LIBRARY_PREFIX}ggml.so.${CMAKE_MATCH_2})
    if(APPLE)
      set(ggml_name ${CMAKE_SHARED_LIBRARY_PREFIX}ggml.${CMAKE_MATCH_2}.dylib)
    endif()
  else()
    message(WARNING "Building without ggml, since ${ggml_file} is not version ${ggml_oldest} or later")
  endif()
endif()

if(ggml_version)
  # Their folder may also have other versions of curl's or hwloc's.
  set(ggml_headers ${PROJECT_BINARY_DIR}/ggml)
  foreach(header ggml.h ggml-alloc.h ggml-backend.h)
    configure_file(${YOKE_GGML_HEADERS}/${header} ${ggml_headers}/${header} COPYONLY)
  endforeach()
  list(FILTER library_sources EXCLUDE REGEX "/src/device/ggml/stub\\.c")
  set_source_files_properties(src/device/ggml/library.c src/device/ggml/recurrent.c PROPERTIES COMPILE_DEFINITIONS
      "YOKE_GGML_LIBRARY=\"${YOKE_GGML_LIBRARY}\";YOKE_GGML_NAME=\"${ggml_name}\";${ggml_version}")
else()
  file(GLOB needing_ggml src/device/ggml/*.c)
  list(FILTER needing_ggml EXCLUDE REGEX "/(stub|footprint|types)\\.c$")
  list(REMOVE_ITEM library_sources ${needing_ggml})
endif()
# Look again next time.
unset(YOKE_GGML_LIBRARY CACHE)
unset(YOKE_GGML_HEADERS CACHE)
