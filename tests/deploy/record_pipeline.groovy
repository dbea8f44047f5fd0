// Parse a Jenkinsfile, and run it once for each set of parameters. Each step is a fake that only
// records its name and arguments.
import groovy.json.JsonOutput
import groovy.json.JsonSlurper
import org.codehaus.groovy.control.CompilerConfiguration

abstract class Recorder extends Script {
    def steps = []
    def isSkipping = false

    def methodMissing(String name, arguments) {
        def values = arguments.findAll { !(it instanceof Closure) }
        def body = arguments.find { it instanceof Closure }
        if (name == 'stage') isSkipping = false
        if (name == 'expression') isSkipping = !body()
        if (isSkipping || name == 'expression') return null
        steps << [name: name, values: values, interpolated: values.any { it instanceof GString }]
        body?.call()
        return [(name): values]
    }
}

def configuration = new CompilerConfiguration(scriptBaseClass: Recorder.name)
def recordings = new JsonSlurper().parseText(args[1]).collect { params ->
    def causes = params.remove('causes') ?: []
    def build = [getBuildCauses: { kind -> causes.findAll { it == kind } }]
    def binding = new Binding(params: params, currentBuild: build, any: 'any', scm: 'scm')
    def pipeline = new GroovyShell(Recorder.classLoader, binding, configuration).parse(new File(args[0]))
    pipeline.run()
    [steps: pipeline.steps, environment: binding.variables.findAll { it.key ==~ /[A-Z_]+/ }]
}
println JsonOutput.toJson(recordings)
