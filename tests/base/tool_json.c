/* Reads a JSON text from each line of stdin, and prints it again, or else "error: " and the cause. */
#include <string.h>

#include "printing.h"

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *value = json_parse("the line", line, size - 1), *copy = json_deep_copy(value);
        if (!value || print_value(copy) != 0)
            printf("error: %s\n", error_message());
        json_decref(value);
        json_decref(copy);
    }
    free(line);
    return 0;
}
