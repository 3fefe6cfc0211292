# Tab completion for runutils. Turn it on with: TOOL --completions fish | source

# Added to, not reset: tools that were installed one by one each bring a copy of this script.
function _runutils_option -a tool takes description
    for spelling in $argv[4..]
        contains -- "$tool $spelling" $_runutils_options; and continue
        set -ga _runutils_options "$tool $spelling"
        set -ga _runutils_takes $takes
        set -ga _runutils_descriptions $description
    end
end

function _runutils_command -a tool operands
    set -ga _runutils_commands $tool
    set -ga _runutils_operands $operands
    string match -q '* *' $tool; and return
    complete -c $tool -e
    complete -c $tool -f -a "(_runutils $tool)"
end

# Read a word of options. If one takes a value, set `takes`, and `attached` to the rest.
function _runutils_read_options -S -a word
    set -l parts (string match -r -- '^(--[^=]*|-.)(.*)' $word)
    set -l found flag
    set -l index (contains -i -- "$tool $parts[2]" $_runutils_options)
    and set found $_runutils_takes[$index]
    switch $found
        case flag
        case 'mode *'
            set operands (string replace 'mode ' '' $found)
        case '*'
            set takes $found
            set attached "$parts[3]"
            return
    end
    if string match -qr -- '^-[^-][^-=]' $word
        _runutils_read_options -$parts[3]
    end
end

# Print each value with `lead`, what stands before it in the word.
function _runutils_value -a takes lead value
    set -l values
    switch $takes
        case files
            set values (complete -C "_runutils_any_file $value")
        case directories
            set values (complete -C "_runutils_any_file $value" | string match -e -r '/$')
        case variables
            set values (set --names --export)
        case commands
            set values (complete -C "$value")
        case 'list *'
            set lead $lead(string replace -r -- '[^,]*$' '' $value)
            set values (string split -n ' ' $takes)[2..]
        case 'words *'
            set values (string split -n ' ' $takes)[2..]
    end
    string join \n -- $lead$values
end

# Quotes, ~ and a leading variable are understood. Nothing on the line is ever run.
function _runutils_jobs -a queue
    set queue (string replace -r -- '^~(?=/|$)' '$$HOME' $queue)
    if set -l parts (string match -r -- '^\$(\w+)(.*)' $queue)
        set -l name $parts[2]
        set queue "$$name$parts[3]"
    end
    test -n "$queue"; or set queue "$NQDIR"
    test -n "$queue"; or set queue .
    string replace -rf -- '.*/(,[0-9a-f]{11}\.[0-9]+)$' '$1' (for log in $queue/,*; echo $log; end) ''
end

function _runutils -a tool
    set -l words (commandline -opc)
    set -l current "$(commandline -ct)"
    set -e words[1]
    if contains -- "$tool $words[1]" $_runutils_commands
        set tool "$tool $words[1]"
        set -e words[1]
    end
    set -l operands $_runutils_operands[(contains -i -- $tool $_runutils_commands)]
    set -l is_first (set -q words[1]; or echo yes)
    set -l takes ''
    set -l attached ''
    set -l directory ''
    set -l ended ''
    while set -q words[1]
        if test -n "$takes"
            set attached "=$words[1]"
        else if test -z "$ended"; and test "$words[1]" = --
            set ended yes
        else if test -z "$ended"; and string match -qr -- '^-.' $words[1]
            _runutils_read_options $words[1]
        else if test $operands = command
            complete -C "$(string join ' ' -- (string escape -- $words)) $current"
            return
        else if test $operands = queue
            set operands command
            set ended ''
        end
        if test -n "$attached"
            test "$takes" = directories; and set directory (string replace -r -- '^=' '' $attached)
            set takes ''
            set attached ''
        end
        set -e words[1]
    end
    if test -n "$takes"
        _runutils_value $takes '' $current
    else if test -z "$ended"; and string match -q -- '-*' $current
        test $current = -; or _runutils_read_options $current
        if test -n "$attached"
            set -l value (string replace -r -- '^=' '' $attached)
            set -l length (math (string length -- $current) - (string length -- $value))
            _runutils_value $takes (string sub -l $length -- $current) $value
            return
        end
        for option in (string match -- "$tool -*" $_runutils_options)
            set -l index (contains -i -- $option $_runutils_options)
            printf '%s\t%s\n' (string replace "$tool " '' $option) $_runutils_descriptions[$index]
        end
    else if test $operands = command
        complete -C "$current"
    else if test $operands = jobs
        _runutils_jobs $directory
    else if test $operands = subcommand -a -n "$is_first"
        string replace -f -- "$tool " '' (string match -- "$tool *" $_runutils_commands) ''
    end
end
